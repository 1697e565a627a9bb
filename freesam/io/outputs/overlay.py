"""Drawing masks and prompts over an image."""

import math
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageChops, ImageDraw, ImageFilter

from freesam.masks.records import Mask
from freesam.masks.rle import to_patch

_LONGEST_SIDE = 2048
_OPACITY = [255] * 255 + [128]  # by a pixel's blurred mask value: a solid edge, a tint inside
COLOURS = ["#1e90ff", "#2ee66b", "#ffd91a", "#ff3dc8", "#19e0e0", "#9b5cff", "#ff7a1a", "#b6f21d"]


def draw_overlay(
    image: np.ndarray,
    masks: Sequence[np.ndarray | Mask],
    points: Sequence[tuple[float, float, int]] = (),
    boxes: Sequence[tuple[float, float, float, float]] = (),
) -> Image.Image:
    """Tint and outline each mask, and mark the prompts. A large image is scaled down.

    image: H x W x 3 uint8 RGB. masks: records, or H x W bool.
    points: X, Y, label, and boxes: XYXY, in image pixels.
    """
    overlay = Image.fromarray(image)  # a copy, as Pillow keeps RGB in four bytes
    overlay.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    scale = max(overlay.size) / max(image.shape[:2])
    line = max(1, round(max(overlay.size) / 600))

    # Large masks first, so that the small ones inside them stay visible.
    areas = [mask.area if isinstance(mask, Mask) else np.count_nonzero(mask) for mask in masks]
    for index in sorted(range(len(masks)), key=lambda i: -areas[i]):
        if areas[index]:
            corner, shape = _scaled(masks[index], image.shape[:2], overlay.size, line)
            opacity = ImageChops.multiply(shape, shape.filter(ImageFilter.BoxBlur(line)).point(_OPACITY))
            overlay.paste(COLOURS[index % len(COLOURS)], corner, opacity)

    draw = ImageDraw.Draw(overlay)
    for box in boxes:
        # Kept to just outside the image: Pillow draws in 32-bit integers.
        corners = [min(max(value * scale, -line), _LONGEST_SIDE + line) for value in box]
        draw.rectangle(corners, outline="white", width=line)
    for x, y, label in points:
        fill = "#00b140" if label else "#e02020"
        draw.circle((x * scale, y * scale), 5 * line, fill=fill, outline="white", width=line)
    return overlay


def _scaled(
    mask: np.ndarray | Mask, size: tuple[int, ...], target: tuple[int, int], margin: int
) -> tuple[tuple[int, int], Image.Image]:
    """The mask's box and a margin, at the overlay's scale, and the X and Y of its corner there.

    size: the image's H and W. target: the overlay's W and H.
    """
    if isinstance(mask, Mask):
        (rows, columns), patch = to_patch(mask.runs, size[0])
    else:
        rows, columns, patch = slice(0, size[0]), slice(0, size[1]), mask

    def span(inner: slice, full: int, small: int) -> tuple[int, int, float, float]:
        start = max(inner.start * small // full - margin, 0)
        end = min(math.ceil(inner.stop * small / full) + margin, small)
        return start, end, start * full / small, end * full / small

    left, right, x0, x1 = span(columns, size[1], target[0])
    top, bottom, y0, y1 = span(rows, size[0], target[1])
    x, y = int(x0), int(y0)
    canvas = np.zeros((math.ceil(y1) - y, math.ceil(x1) - x), np.uint8)
    canvas[rows.start - y : rows.stop - y, columns.start - x : columns.stop - x] = patch
    canvas *= 255
    box = x0 - x, y0 - y, x1 - x, y1 - y
    scaled = Image.fromarray(canvas).resize((right - left, bottom - top), Image.Resampling.BOX, box)
    return (left, top), scaled
