"""COCO instance annotations for `check`: each object's box, its mask and a point inside it."""

import math
import os
import re
import warnings
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from pycocotools import mask as coco_mask
from scipy.ndimage import distance_transform_edt

from freesam.errors import FreesamError, prefixed
from freesam.io.images import read_image
from freesam.io.prompts import coco
from freesam.io.prompts.entries import Image, Note, Row, Source
from freesam.io.prompts.values import normalized_part, require_size

Rle = dict[str, Any]


@dataclass(frozen=True, eq=False)
class AnnotatedImage:
    path: Path
    size: tuple[int, int]  # H, W, as the annotations give them
    boxes: np.ndarray  # N x 4 float, XYXY in image pixels
    rles: list[Rle] = field(repr=False)

    def read(self) -> np.ndarray:
        """The H x W x 3 uint8 image. Raises if its size differs from the annotated size."""
        image = read_image(self.path)
        with prefixed(self.path):
            require_size(image.shape[:2], self.size, "annotated as")
        return image

    def mask(self, index: int) -> np.ndarray:
        """One object's H x W bool mask."""
        return _decode(self.rles[index])


def read_annotations(path: Path, folder: Path) -> list[AnnotatedImage]:
    """The images that have objects, in the file's order. Crowd regions and empty masks are not objects."""
    images, objects, problems = {}, defaultdict(list), []
    for entry in coco.read(Source(path, path.name), masks=True):
        if isinstance(entry, Image):
            images[entry.key] = entry
        elif isinstance(entry, Row):
            objects[entry.key].append(entry)
        elif isinstance(entry, Note) and entry.problem:
            problems.append(entry)
    # A bad category, or a bad image that has no objects, does not affect the check.
    for problem in problems:
        if problem.kind == "annotation" or (problem.kind == "image" and problem.key in objects):
            raise FreesamError(problem.message)
    with prefixed(path):
        if problems and not images:
            raise FreesamError("not COCO annotations: it lists no valid image")
        for key, rows in objects.items():
            if key not in images:
                raise FreesamError(f"{rows[0].prompt.origin}: its image {key} is not in the list of images")
        found = [_annotated(image, objects[key], folder) for key, image in images.items() if key in objects]
        if not any(image.rles for image in found):
            raise FreesamError("no object is annotated (crowd regions are skipped)")
    return [image for image in found if image.rles]


def inner_point(mask: np.ndarray) -> tuple[int, int]:
    """X and Y of the pixel that is farthest from the edges of a bool mask, which must not be empty."""
    rows, columns = np.flatnonzero(mask.any(1)), np.flatnonzero(mask.any(0))
    depths = distance_transform_edt(np.pad(mask[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1], 1))
    ridge = np.argwhere(depths == depths.max())
    y, x = ridge[((ridge - ridge.mean(0)) ** 2).sum(1).argmin()]
    return int(x + columns[0] - 1), int(y + rows[0] - 1)


def _annotated(image: Image, rows: list[Row], folder: Path) -> AnnotatedImage:
    path, size, boxes, rles = folder / image.reference, image.size, [], []
    if size is None or min(size) < 1 or math.prod(size) >= 2**31:
        raise FreesamError(f"{image.origin}: its width and height are missing or invalid")
    if not os.path.isfile(path):
        raise FreesamError(f"{image.origin}: {path} is missing")
    for row in rows:
        with prefixed(row.prompt.origin):
            if problem := normalized_part(row.prompt):
                raise FreesamError(problem)
            x0, y0, x1, y1 = box = row.prompt.box or (0, 0, 0, 0)
            if min(x1, size[1]) <= max(x0, 0) or min(y1, size[0]) <= max(y0, 0):
                raise FreesamError("its bbox has no area inside the image")
            shape = row.segmentation
            rle = _checked(shape, size) if isinstance(shape, dict) else _filled(shape, size)
        if rle is not None and coco_mask.area(rle):
            boxes.append(box)
            rles.append(rle)
    return AnnotatedImage(path, size, np.array(boxes, float), rles)


def _checked(rle: Rle, size: tuple[int, int]) -> Rle:
    """pycocotools trusts its input, and reads past the end of a damaged mask."""
    counts, pixels = rle.get("counts"), math.prod(size)
    if rle.get("size") != list(size):
        raise FreesamError(f"its mask's size is {rle.get('size')}, but its image's is {list(size)}")
    if (
        isinstance(counts, list)
        and all(_is_within(n, pixels) and n >= 0 and n % 1 == 0 for n in counts)
        and sum(counts) == pixels
    ):
        return coco_mask.frPyObjects(rle, *size)
    is_whole_text = isinstance(counts, str) and re.fullmatch("[0-o]*[0-O]", counts)
    if is_whole_text and _fits(counts, pixels) and not _fits(counts, pixels - 1):
        return rle
    raise FreesamError("its mask's run lengths do not add up to the image's size")


def _decode(rle: Rle) -> np.ndarray:
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # pycocotools under NumPy 2
        return coco_mask.decode(rle).view(bool)


def _fits(counts: Any, pixels: int) -> bool:
    try:
        return _decode({"size": [pixels, 1], "counts": counts}) is not None
    except ValueError:
        return False


def _filled(polygons: Any, size: tuple[int, int]) -> Rle | None:
    """Rasterize with pycocotools, because published scores depend on its edge pixels."""
    if not (isinstance(polygons, list) and polygons and all(isinstance(part, list) for part in polygons)):
        raise FreesamError("its segmentation must be a list of polygons or a run-length mask")
    reach = 10 * max(size)  # pycocotools walks every edge in full, however far outside the image
    if any(len(part) % 2 or not all(_is_within(value, reach) for value in part) for part in polygons):
        raise FreesamError("its polygons must be X, Y pairs of image pixels")
    # Two points enclose nothing, and pycocotools would mistake them for a box.
    polygons = [part for part in polygons if len(part) >= 6]
    return coco_mask.merge(coco_mask.frPyObjects(polygons, *size)) if polygons else None


def _is_within(value: object, limit: int) -> bool:
    return isinstance(value, int | float) and abs(value) <= limit
