"""YOLO's segmentation labels: a line of class and polygon for each object, and the classes' names."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from freesam.errors import FreesamError
from freesam.masks.polygons import join, to_polygons
from freesam.masks.records import Mask

# A class's id is its line number, so larger ids would give a file of mostly placeholders.
_MOST_CLASSES = 100_000

Trace = Callable[[np.ndarray, int, float], np.ndarray]  # like `outer_polygon`


def outer_polygon(runs: np.ndarray, height: int, tolerance: float) -> np.ndarray:
    """One polygon along the corners of the mask's pixels."""
    return join(to_polygons(runs, height, tolerance))


def yolo_text(masks: Sequence[Mask], size: tuple[int, int], trace: Trace, tolerance: float) -> bytes:
    """size: H, W. No mask is empty."""
    categories = [(mask.prompt and mask.prompt.category_id) or 0 for mask in masks]
    pairs = zip(categories, masks, strict=True)
    return "".join(yolo_line(one, mask.runs, size, trace, tolerance) for one, mask in pairs).encode()


def yolo_line(
    category: int, runs: np.ndarray, size: tuple[int, int], trace: Trace = outer_polygon, tolerance: float = 0
) -> str:
    if category < 0:
        raise FreesamError(f"category {category} cannot be a YOLO class, as it is negative")
    number = f" %.{max(6, len(str(max(size))) + 1)}f"  # to a twentieth of a pixel, or better
    coords = (trace(runs, size[0], tolerance) / size[::-1]).ravel().tolist()
    return f"{category}{number * len(coords) % tuple(coords)}\n"


def class_lines(categories: Iterable[Mapping[str, Any]]) -> list[str]:
    """Line i holds class i's name, or its number if it has none. Empty if the ids are too large."""
    names = {one["id"]: " ".join(str(one.get("name", "")).split()) for one in categories}
    count = max(names, default=-1) + 1
    return [f"{names.get(index) or index}\n" for index in range(count if count <= _MOST_CLASSES else 0)]
