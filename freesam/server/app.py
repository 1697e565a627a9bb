"""The page's routes."""

import base64
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO

import flask
import numpy as np
from flask.typing import ResponseReturnValue
from werkzeug.exceptions import HTTPException

from freesam.data import SAMPLE_IMAGE
from freesam.errors import FreesamError
from freesam.io.images import read_image
from freesam.memory import is_out_of_memory
from freesam.models.family import Model, segmenter_of
from freesam.server.images import OpenImages, mask_png, stencil_png
from freesam.server.network import MAX_UPLOAD, is_own_name

_MAX_PIXELS = 250_000_000  # every click makes a mask of the full size
_MAX_PROMPT = 1 << 16  # bytes
_POLICY = "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'"


def create_app(model: Model, label: str, host: str) -> flask.Flask:
    """label: what the page calls the model. host: the address that the server listens on."""
    app, request = flask.Flask(__name__), flask.request
    images = OpenImages(segmenter_of(model))
    # One thread owns the model and the images: one image is in memory at a time, and timings do not overlap.
    worker = ThreadPoolExecutor(1, "freesam-demo")

    def describe(image: np.ndarray) -> dict[str, object]:
        key = images.add(image)
        height, width = image.shape[:2]
        return {"key": key, "width": width, "height": height, "encoder_ms": images.get(key).encoder_ms}

    def predict(key: str) -> tuple[np.ndarray, float, float]:
        request.max_content_length = _MAX_PROMPT
        prompt = request.get_json(silent=True)
        return worker.submit(lambda: images.get(key).predict(prompt)).result()

    @app.before_request
    def refuse_other_sites() -> None:
        # Another site's page can send requests here, and read the answers if it points its own name at us.
        if not is_own_name(request.host, host):
            flask.abort(403, "unknown host name: use the address that the server printed")
        if request.origin not in (None, f"http://{request.host}", f"https://{request.host}"):
            flask.abort(403, "requests from other sites are refused")

    @app.after_request
    def restrict(response: flask.Response) -> flask.Response:
        response.headers["Content-Security-Policy"] = _POLICY
        response.headers["X-Content-Type-Options"] = "nosniff"
        return response

    @app.errorhandler(FreesamError)
    def bad_input(error: FreesamError) -> ResponseReturnValue:
        return {"error": str(error)}, 400

    @app.errorhandler(MemoryError)
    @app.errorhandler(RuntimeError)
    def out_of_memory(error: Exception) -> ResponseReturnValue:
        if not is_out_of_memory(error):
            raise error
        return {"error": "the server ran out of memory: try a smaller image, or a smaller --model"}, 507

    @app.errorhandler(HTTPException)
    def refused(error: HTTPException) -> ResponseReturnValue:
        return {"error": error.description}, error.code or 500

    @app.get("/")
    def page() -> ResponseReturnValue:
        return app.send_static_file("index.html")

    @app.get("/about")
    def about() -> ResponseReturnValue:
        return {"model": label, "max_upload": MAX_UPLOAD}

    @app.post("/sample")
    def sample() -> ResponseReturnValue:
        return worker.submit(lambda: describe(read_image(SAMPLE_IMAGE))).result()

    @app.post("/pictures")
    def upload() -> ResponseReturnValue:
        stream = request.stream
        return worker.submit(lambda: describe(_read_upload(stream))).result()

    @app.get("/pictures/<key>/preview.jpg")
    def preview(key: str) -> ResponseReturnValue:
        return flask.Response(worker.submit(images.get, key).result().preview, mimetype="image/jpeg")

    @app.post("/pictures/<key>/mask")
    def mask(key: str) -> ResponseReturnValue:
        pixels, score, milliseconds = predict(key)
        stencil = f"data:image/png;base64,{base64.b64encode(stencil_png(pixels)).decode()}"
        area = int(np.count_nonzero(pixels))
        return {"stencil": stencil, "score": score, "area": area, "decoder_ms": milliseconds}

    @app.post("/pictures/<key>/mask.png")
    def download(key: str) -> ResponseReturnValue:
        return flask.Response(mask_png(predict(key)[0]), mimetype="image/png")

    return app


def _read_upload(stream: IO[bytes]) -> np.ndarray:
    """The server never sees the file's name: the page adds it to our messages."""
    with tempfile.TemporaryDirectory(prefix="freesam-demo-") as folder:
        path = Path(folder, "upload")
        with path.open("wb") as file:
            shutil.copyfileobj(stream, file)
        try:
            return read_image(path, max_pixels=_MAX_PIXELS)
        except FreesamError as error:
            message = str(error).removeprefix(f"{path}: ").replace(str(path), "the file")
            raise FreesamError(message.partition("; --max-pixels")[0]) from error
