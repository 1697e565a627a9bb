"""A picture of an image with its masks and prompts, for a person to look at."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageChops, ImageDraw, ImageFilter

_LONGEST_SIDE = 2048
_OPACITY = 0.5
_COLOURS = ["#1e90ff", "#2ee66b", "#ffd91a", "#ff3dc8", "#19e0e0", "#9b5cff", "#ff7a1a", "#b6f21d"]


def draw_overlay(
    image: np.ndarray,
    masks: Sequence[np.ndarray],
    points: Sequence[tuple[float, float, int]] = (),
    boxes: Sequence[tuple[float, float, float, float]] = (),
) -> Image.Image:
    """Tint and outline each mask, and mark the prompts. A large image is scaled down.

    image: H x W x 3 uint8 RGB. masks: H x W bool. points: X, Y, label, and boxes: XYXY, in image pixels.
    """
    picture = Image.fromarray(image).copy()
    picture.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    scale = max(picture.size) / max(image.shape[:2])
    line = max(1, round(max(picture.size) / 600))

    # Large masks first, so that the small ones inside them stay visible.
    for index in sorted(range(len(masks)), key=lambda i: -np.count_nonzero(masks[i])):
        mask = Image.fromarray(masks[index].astype(np.uint8) * 255).resize(picture.size, Image.Resampling.BOX)
        edge = ImageChops.subtract(mask, mask.filter(ImageFilter.MinFilter(2 * line + 1)))
        tint = mask.point(lambda value: round(value * _OPACITY))
        picture.paste(_COLOURS[index % len(_COLOURS)], mask=ImageChops.lighter(tint, edge))

    draw = ImageDraw.Draw(picture)
    for box in boxes:
        # Kept to just outside the picture: Pillow draws in 32-bit integers.
        corners = [min(max(value * scale, -line), _LONGEST_SIDE + line) for value in box]
        draw.rectangle(corners, outline="white", width=line)
    for x, y, label in points:
        fill = "#00b140" if label else "#e02020"
        draw.circle((x * scale, y * scale), 5 * line, fill=fill, outline="white", width=line)
    return picture
