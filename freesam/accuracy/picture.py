"""The worst masks side by side: the reference's, the model's, and where they differ."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from freesam.io.outputs.overlay import draw_overlay

_PANEL, _GAP, _CAPTION = 400, 8, 30
_LOST, _GAINED = (255, 60, 40), (0, 225, 255)


@dataclass(frozen=True, eq=False)
class CloseUp:
    """One object, cut out and scaled to a panel."""

    name: str
    iou: float
    image: np.ndarray  # H x W x 3 uint8
    reference: np.ndarray  # H x W bool
    model: np.ndarray
    box: tuple[float, float, float, float]  # XYXY in the panel's pixels


def close_up(
    name: str, iou: float, image: np.ndarray, reference: np.ndarray, model: np.ndarray, box: Sequence[float]
) -> CloseUp:
    """The part of `image` around both masks and the XYXY box, which are in its pixels."""
    either = reference | model
    xs = [box[0], box[2], *np.flatnonzero(either.any(0))]
    ys = [box[1], box[3], *np.flatnonzero(either.any(1))]
    margin = 8 + 0.1 * max(np.ptp(xs), np.ptp(ys))
    left, top = int(max(min(xs) - margin, 0)), int(max(min(ys) - margin, 0))
    right, bottom = int(min(max(xs) + margin, image.shape[1])), int(min(max(ys) + margin, image.shape[0]))
    scale = _PANEL / max(right - left, bottom - top)
    size = max(1, round((right - left) * scale)), max(1, round((bottom - top) * scale))

    def cut(pixels: np.ndarray, resample: Image.Resampling = Image.Resampling.NEAREST) -> np.ndarray:
        return np.asarray(Image.fromarray(pixels[top:bottom, left:right]).resize(size, resample))

    x0, y0, x1, y1 = (np.array(box) - (left, top, left, top)) * scale
    return CloseUp(
        name, iou, cut(image, Image.Resampling.BICUBIC), cut(reference), cut(model), (x0, y0, x1, y1)
    )


def draw_close_ups(close_ups: Sequence[CloseUp], reference: str, model: str) -> Image.Image:
    """One row per object. `reference` and `model` are the precisions for the column titles."""
    height = _CAPTION + (sum(_CAPTION + len(item.image) for item in close_ups) or _CAPTION) + _GAP
    sheet = Image.new("RGB", (3 * (_PANEL + _GAP) + _GAP, height), "white")
    draw, font = ImageDraw.Draw(sheet), ImageFont.load_default(16)
    columns = [_GAP + index * (_PANEL + _GAP) for index in range(3)]
    titles = f"reference ({reference})", f"model ({model})", "difference: red is lost, cyan is gained"
    for x, title in zip(columns, titles, strict=True):
        draw.text((x, _GAP), title, "black", font)
    y = _CAPTION
    if not close_ups:
        draw.text((_GAP, y + _GAP), "no masks were compared: the reference found no object", "black", font)
    for item in close_ups:
        name = item.name.encode("ascii", "replace").decode()  # Pillow's built-in font has little beyond ASCII
        draw.text((_GAP, y + _GAP), f"IoU {item.iou:.4f}   {name[-120:]}", "black", font)
        panels = [draw_overlay(item.image, [mask], boxes=[item.box]) for mask in (item.reference, item.model)]
        for x, panel in zip(columns, [*panels, _difference(item)], strict=True):
            sheet.paste(panel, (x, y + _CAPTION))
        y += _CAPTION + len(item.image)
    return sheet


def _difference(item: CloseUp) -> Image.Image:
    pixels = np.repeat(item.image.mean(2, keepdims=True) / 4, 3, axis=2).astype(np.uint8)
    pixels[item.reference & item.model] += 70
    pixels[item.reference & ~item.model] = _LOST
    pixels[item.model & ~item.reference] = _GAINED
    return Image.fromarray(pixels)
