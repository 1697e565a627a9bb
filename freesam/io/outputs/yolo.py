"""YOLO's segmentation labels: a line of class and polygon for each object, and the classes' names."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from freesam.errors import FreesamError
from freesam.masks.polygons import join, to_polygons
from freesam.masks.records import Mask

# A class's id is its line number, so larger ids would give a file of mostly placeholders.
_MOST_CLASSES = 100_000


def yolo_text(masks: Sequence[Mask], size: tuple[int, int]) -> bytes:
    """size: H, W. No mask is empty."""
    categories = [(mask.prompt and mask.prompt.category_id) or 0 for mask in masks]
    return "".join(
        yolo_line(one, mask.runs, size) for one, mask in zip(categories, masks, strict=True)
    ).encode()


def yolo_line(category: int, runs: np.ndarray, size: tuple[int, int]) -> str:
    if category < 0:
        raise FreesamError(f"category {category} cannot be a YOLO class, as it is negative")
    number = f" %.{max(6, len(str(max(size))) + 1)}f"  # to a twentieth of a pixel, or better
    coords = (join(to_polygons(runs, size[0])) / size[::-1]).ravel().tolist()
    return f"{category}{number * len(coords) % tuple(coords)}\n"


def class_lines(categories: Iterable[Mapping[str, Any]]) -> list[str]:
    """Line i holds class i's name, or its number if it has none. Empty if the ids are too large."""
    names = {one["id"]: " ".join(str(one.get("name", "")).split()) for one in categories}
    count = max(names, default=-1) + 1
    return [f"{names.get(index) or index}\n" for index in range(count if count <= _MOST_CLASSES else 0)]
