"""The images that are open in the page's tabs, and their masks."""

import io
import secrets
import time
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image

from freesam.errors import FreesamError
from freesam.kernels import dispatch
from freesam.kernels.transfer import to_numpy
from freesam.masks.records import Prompt
from freesam.models.segmenter import Embedding, Segmenter
from freesam.segmentation.prompted import decode_best, require_finite

MAX_IMAGES = 16
MAX_POINTS = 64
_PREVIEW_SIDE = 2048


@dataclass(frozen=True)
class OpenImage:
    """An embedded image. Its full-size pixels are not kept."""

    segmenter: Segmenter
    embedding: Embedding
    preview: bytes  # JPEG
    encoder_ms: float

    def predict(self, prompt: object) -> tuple[np.ndarray, float, float]:
        """The H x W bool mask, its score, and the milliseconds that it took.

        prompt: the page's JSON, `{"points": [[x, y, label], ...], "box": [x0, y0, x1, y1] or null}`.
        """
        start = time.perf_counter()
        logits, scores, threshold = decode_best(self.segmenter, self.embedding, [_read_prompt(prompt)])
        enlarged = dispatch.backend(logits.device).enlarge(logits[0], self.embedding.frame, threshold)
        (mask,), (score,) = to_numpy(enlarged, scores[0])
        require_finite(score)
        return mask, float(score), 1000 * (time.perf_counter() - start)


class OpenImages:
    """The `MAX_IMAGES` most recently used images, by keys that cannot be guessed. Not thread-safe."""

    def __init__(self, segmenter: Segmenter) -> None:
        self._segmenter = segmenter
        self._open: OrderedDict[str, OpenImage] = OrderedDict()

    def add(self, image: np.ndarray) -> str:
        start = time.perf_counter()
        (embedding,) = self._segmenter.embed([image])
        if (device := self._segmenter.device).type != "cpu":
            torch.accelerator.synchronize(device)
        milliseconds = 1000 * (time.perf_counter() - start)
        key = secrets.token_urlsafe(16)
        preview = _encode(_shrunk(image), "JPEG", quality=92)
        self._open[key] = OpenImage(self._segmenter, embedding, preview, milliseconds)
        if len(self._open) > MAX_IMAGES:
            self._open.popitem(last=False)
        return key

    def get(self, key: str) -> OpenImage:
        if key not in self._open:
            raise FreesamError("the server no longer has this image: open it again")
        self._open.move_to_end(key)
        return self._open[key]


def mask_png(mask: np.ndarray) -> bytes:
    """At full size, 8-bit grey: 255 for the object and 0 elsewhere."""
    return _encode(Image.fromarray(mask * np.uint8(255)), "PNG")


def stencil_png(mask: np.ndarray) -> bytes:
    """At the preview's size: blue on the object, and transparent elsewhere."""
    stencil = _shrunk(mask.astype(np.uint8))
    stencil.putpalette([0, 0, 0, 30, 144, 255])
    return _encode(stencil, "PNG", transparency=0, compress_level=1)


def _shrunk(pixels: np.ndarray) -> Image.Image:
    image = Image.fromarray(pixels)
    image.thumbnail((_PREVIEW_SIDE, _PREVIEW_SIDE), Image.Resampling.BOX)
    return image


def _encode(image: Image.Image, kind: str, **options: Any) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def _read_prompt(prompt: object) -> Prompt:
    shape = "a prompt has `points`, rows of X, Y and a label of 0 or 1, and a `box` of X0, Y0, X1, Y1"
    if not isinstance(prompt, dict):
        raise FreesamError(shape)
    try:
        points = np.array(prompt.get("points") or np.empty((0, 3)), np.float64)
        box = None if prompt.get("box") is None else np.array(prompt["box"], np.float64)
    except (TypeError, ValueError, OverflowError) as error:
        raise FreesamError(shape) from error
    if points.shape[1:] != (3,) or not np.isin(points[:, 2], (0, 1)).all():
        raise FreesamError(shape)
    if len(points) > MAX_POINTS:
        raise FreesamError(f"a mask takes {MAX_POINTS} points at most: undo or clear some")
    if box is None and not points[:, 2].any():
        raise FreesamError("click on the object too, or drag a box around it")
    if box is not None and (box.shape != (4,) or not (box[:2] < box[2:]).all()):
        raise FreesamError("a box is X0, Y0, X1, Y1, with X0 < X1 and Y0 < Y1")
    if not np.isfinite(points).all() or (box is not None and not np.isfinite(box).all()):
        raise FreesamError("the prompt holds NaN or infinity")
    return Prompt(None if box is None else tuple(box), tuple(map(tuple, points)))
