"""The server in a test: called directly, or on a loopback port."""

import io
import threading
from contextlib import contextmanager

import numpy as np
from fastapi.testclient import TestClient
from PIL import Image

import freesam
from freesam.masks.rle import from_mask, to_strings
from freesam.server import limits, network
from freesam.server.access import Access
from freesam.server.app import create_app
from freesam.server.service import Service


def app_of(model, studio=None, store_mib=limits.STORE_MIB, **access):
    return create_app(Service(model, "tiny", store_mib), Access(**access), studio)


def client_of(model, **options):
    """Calls the application, with no socket."""
    return TestClient(app_of(model, **options), "http://localhost", raise_server_exceptions=False)


@contextmanager
def running(app):
    """The URL of the application."""
    with network.listen("127.0.0.1", 0) as listener:
        server = network.build_server(app)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        url = network.url_of(listener)
        thread.start()
        try:
            yield url
        finally:
            server.should_exit = True
            thread.join(20)


def noise(seed, shape=(30, 40, 3), dtype=np.uint8, kind="PNG"):
    """An image file's bytes."""
    buffer = io.BytesIO()
    Image.fromarray(np.random.default_rng(seed).integers(256, size=shape, dtype=dtype)).save(buffer, kind)
    return buffer.getvalue()


def upload(client, data):
    """The image's path in the API."""
    return f"/v1/images/{client.post('/v1/images', content=data).json()['id']}"


def library_mask(model, image, points=None, labels=None, box=None):
    """What SamPredictor gives: for a single point, the best candidate. image: a path, or a file's bytes."""
    predictor = freesam.SamPredictor(model)
    predictor.set_image(Image.open(io.BytesIO(image)) if isinstance(image, bytes) else image)
    several = box is None and len(points) == 1
    masks, scores, _ = predictor.predict(points, labels, box, multimask_output=several)
    assert 0 < masks[scores.argmax()].mean() < 1
    return masks[scores.argmax()]


def run_lengths_of(mask):
    return {"size": list(mask.shape), "counts": to_strings([from_mask(mask)])[0]}
