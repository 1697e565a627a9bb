"""The page, and the routes of `freesam demo` that are not part of the HTTP API."""

import base64
import io
import json
import time
from collections.abc import AsyncIterable, AsyncIterator
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import FileResponse
from PIL import Image

from freesam.data import SAMPLE_IMAGE
from freesam.errors import FreesamError
from freesam.io.outputs.labels import labels_png, paint
from freesam.layers.linear import precision_of
from freesam.masks.records import Mask, Prompt
from freesam.masks.rle import to_mask
from freesam.server import limits
from freesam.server.images import StoredImage
from freesam.server.prompts import require_usable
from freesam.server.schemas import MasksRequest
from freesam.server.service import Service

STATIC = Path(__file__).with_name("static")
_PREVIEW_SIDE = 2048


def page_routes(service: Service) -> APIRouter:
    routes = APIRouter(include_in_schema=False)
    label = f"{service.name} · {precision_of(service.model)} · {service.segmenter.device}"

    # These routes answer 400 for a dropped image and for too many pixels, where the API has 404 and 413.
    def picture(key: str) -> StoredImage:
        if key not in service.images:
            raise FreesamError("the server no longer has this image: open it again")
        return service.images[key]

    async def opened(chunks: AsyncIterable[bytes]) -> dict[str, Any]:
        try:
            image = await service.upload(chunks)
        except limits.Refusal as refusal:
            raise limits.Refusal(400 if refusal.status == 413 else refusal.status, str(refusal)) from refusal
        height, width = image.size
        return {"key": image.id, "width": width, "height": height, "encoder_ms": image.encoder_ms}

    @routes.api_route("/", methods=["GET", "HEAD"])
    async def page() -> Response:
        return FileResponse(STATIC / "index.html")

    @routes.get("/about")
    async def about() -> dict[str, Any]:
        return {"model": label, "max_upload": limits.MAX_UPLOAD}

    @routes.post("/sample")
    async def sample() -> dict[str, Any]:
        return await opened(_sample())

    @routes.post("/pictures")
    async def upload(request: Request) -> dict[str, Any]:
        return await opened(request.stream())

    @routes.get("/pictures/{key}/preview.jpg")
    async def preview(key: str, side: Annotated[int, Query(ge=1, le=4096)] = _PREVIEW_SIDE) -> Response:
        jpeg = await service.pixels(picture(key), lambda x: _encode(_shrunk(x, side), "JPEG", quality=92))
        return Response(jpeg, media_type="image/jpeg")

    @routes.post("/pictures/{key}/mask")
    async def mask(key: str, request: Request) -> dict[str, Any]:
        image, prompt, start = picture(key), _read_prompt(await request.body()), time.perf_counter()

        def render(masks: list[Mask], size: tuple[int, int]) -> dict[str, Any]:
            (one,), milliseconds = masks, 1000 * (time.perf_counter() - start)
            found = {"score": one.predicted_iou, "area": one.area, "decoder_ms": milliseconds}
            return {"stencil": _stencil(to_mask(one.runs, size)), **found}

        return await service.masks(image, [prompt], render)

    @routes.post("/pictures/{key}/mask.png")
    async def mask_image(key: str, request: Request) -> Response:
        png = await service.masks(picture(key), [_read_prompt(await request.body())], _mask_png)
        return Response(png, media_type="image/png")

    @routes.post("/pictures/{key}/labels.png")
    async def label_image(key: str, body: MasksRequest) -> Response:
        image = picture(key)
        png = await service.masks(
            image, body.checked(image.size), lambda *found: labels_png(paint(*found)[0])
        )
        return Response(png, media_type="image/png")

    return routes


async def _sample() -> AsyncIterator[bytes]:
    yield SAMPLE_IMAGE.read_bytes()


def _mask_png(masks: list[Mask], size: tuple[int, int]) -> bytes:
    """At full size, 8-bit grey: 255 for the object and 0 elsewhere."""
    return _encode(Image.fromarray(to_mask(masks[0].runs, size) * np.uint8(255)), "PNG")


def _stencil(mask: np.ndarray) -> str:
    """A data URL at the preview's size: blue on the object, and transparent elsewhere."""
    stencil = _shrunk(mask.astype(np.uint8), _PREVIEW_SIDE)
    stencil.putpalette([0, 0, 0, 30, 144, 255])
    png = _encode(stencil, "PNG", transparency=0, compress_level=1)
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"


def _shrunk(pixels: np.ndarray, side: int) -> Image.Image:
    image = Image.fromarray(pixels)
    image.thumbnail((side, side), Image.Resampling.BOX)
    return image


def _encode(image: Image.Image, kind: str, **options: Any) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def _read_prompt(body: bytes) -> Prompt:
    """From `{"points": [[x, y, label], ...], "box": [x0, y0, x1, y1] or null}`."""
    shape = "a prompt has `points`, rows of X, Y and a label of 0 or 1, and a `box` of X0, Y0, X1, Y1"
    try:
        given = json.loads(body)
        points = np.array(given.get("points") or np.empty((0, 3)), np.float64)
        box = None if given.get("box") is None else np.array(given["box"], np.float64)
    except (AttributeError, TypeError, ValueError, OverflowError, RecursionError) as error:
        raise FreesamError(shape) from error
    if points.shape[1:] != (3,) or not np.isin(points[:, 2], (0, 1)).all():
        raise FreesamError(shape)
    if box is not None and box.shape != (4,):
        raise FreesamError(shape)
    prompt = Prompt(None if box is None else tuple(box), tuple(map(tuple, points)))
    require_usable(prompt)
    return prompt
