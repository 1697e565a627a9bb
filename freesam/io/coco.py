"""COCO instance annotations in: each object's box, its mask and a point inside it."""

import json
import math
import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from freesam.errors import FreesamError, first_line
from freesam.io.images import read_image


@dataclass(frozen=True, eq=False)
class CocoImage:
    """An image file and its annotated objects."""

    path: Path
    size: tuple[int, int]  # H, W, as the annotations give them
    boxes: np.ndarray  # N x 4 float, XYXY in image pixels
    runs: list[np.ndarray] = field(repr=False)  # lengths off and on each object in turn, down the columns

    def read(self) -> np.ndarray:
        """The H x W x 3 uint8 image, if it has the size that its annotations were drawn on."""
        image = read_image(self.path)
        if image.shape[:2] != self.size:
            found, wanted = (f"{size[1]} x {size[0]}" for size in (image.shape, self.size))
            raise FreesamError(f"{self.path}: the upright image is {found}, but annotated as {wanted}")
        return image

    def mask(self, index: int) -> np.ndarray:
        """One object's H x W bool mask."""
        runs = self.runs[index]
        return np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(self.size, order="F")

    def masks(self) -> np.ndarray:
        """N x H x W bool."""
        return np.array([self.mask(index) for index in range(len(self.runs))], order="C")


def read_coco(annotations: Path, folder: Path) -> list[CocoImage]:
    """The images that have objects, in the file's order. Crowd regions and empty masks are not objects."""
    try:
        document = json.loads(annotations.read_bytes())
    except OSError as error:
        raise FreesamError(f"{annotations}: cannot read the annotations: {first_line(error)}") from error
    except (ValueError, RecursionError) as error:
        raise FreesamError(f"{annotations}: not valid JSON: {first_line(error)}") from error
    if not isinstance(document, dict) or not all(
        isinstance(document.get(key), list) and all(isinstance(item, dict) for item in document[key])
        for key in ("images", "annotations")
    ):
        raise FreesamError(f'{annotations}: not COCO annotations: needs lists of "images" and "annotations"')

    with _naming(f"{annotations}: an image"):
        entries = {entry["id"]: entry for entry in document["images"]}
    objects = defaultdict(list)
    for index, item in enumerate(document["annotations"]):
        name = f"{annotations}: annotation {item.get('id', f'at index {index}')}"
        with _naming(name):
            if item["image_id"] not in entries:
                raise FreesamError(f"its image {item['image_id']!r} is not in the list of images")
            if not item.get("iscrowd"):
                objects[item["image_id"]].append((name, item))

    images = [
        _read_entry(f"{annotations}: image {key}", entry, objects[key], folder)
        for key, entry in entries.items()
        if key in objects
    ]
    images = [image for image in images if image.runs]
    if not images:
        raise FreesamError(f"{annotations}: no object is annotated (crowd regions are skipped)")
    return images


def inner_points(masks: np.ndarray) -> np.ndarray:
    """For N x H x W bool masks, N x 2 float XY: the pixel farthest from the mask's and the image's edges."""
    return np.array([_deepest(mask) for mask in masks], float).reshape(-1, 2)


@contextmanager
def _naming(record: str) -> Iterator[None]:
    """Whatever is wrong with a record becomes one line that names it."""
    try:
        yield
    except KeyError as error:
        raise FreesamError(f'{record} has no "{error.args[0]}"') from error
    except (TypeError, ValueError, OverflowError) as error:
        raise FreesamError(f"{record}: {first_line(error)}") from error


def _read_entry(name: str, entry: dict[str, Any], objects: list[tuple[str, Any]], folder: Path) -> CocoImage:
    with _naming(name):
        path, size = folder / entry["file_name"], (int(entry["height"]), int(entry["width"]))
        if min(size) < 1 or math.prod(size) >= 2**31:
            raise FreesamError(f"{size[1]} x {size[0]} is not an image's size")
        if not os.path.isfile(path):
            raise FreesamError(f"{path} is missing")
    boxes, masks = [], []
    for object_name, item in objects:
        with _naming(object_name):
            box, runs = _box(item["bbox"], size), _runs(item["segmentation"], size)
        if runs[1::2].any():
            boxes.append(box)
            masks.append(runs)
    return CocoImage(path, size, np.array(boxes, float), masks)


def _box(bbox: Any, size: tuple[int, int]) -> list[float]:
    if not (isinstance(bbox, list) and len(bbox) == 4 and all(map(_is_number, bbox))):
        raise FreesamError(f"its bbox must be the numbers X, Y, width and height, not {bbox!r:.80}")
    x, y, width, height = bbox
    if min(x + width, size[1]) <= max(x, 0) or min(y + height, size[0]) <= max(y, 0):
        raise FreesamError(f"its bbox {bbox} (X, Y, width, height) has no area inside the image")
    return [x, y, x + width, y + height]


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _runs(segmentation: Any, size: tuple[int, int]) -> np.ndarray:
    rle = segmentation if isinstance(segmentation, dict) else _fill(segmentation, size)
    if tuple(rle["size"]) != size:
        raise FreesamError(f"its mask's size is {rle['size']}, and its image's {list(size)}")
    counts = rle["counts"]
    runs = np.array(_unpack(counts) if isinstance(counts, str) else counts, np.int64)
    if runs.ndim != 1 or (runs < 0).any() or sum(runs.tolist()) != math.prod(size):
        raise FreesamError("its mask's run lengths do not add up to the image")
    return runs


def _fill(polygons: Any, size: tuple[int, int]) -> dict[str, Any]:
    """Polygons as one RLE. pycocotools draws them, since published scores rest on its edge pixels."""
    if not (isinstance(polygons, list) and polygons and all(isinstance(part, list) for part in polygons)):
        raise FreesamError("its segmentation must be a list of polygons or a run-length mask")
    reach = 10 * max(size)  # pycocotools walks the whole of each edge, wherever it leads
    if any(len(part) % 2 or not all(_is_number(v) and abs(v) <= reach for v in part) for part in polygons):
        raise FreesamError("its polygons must be X, Y pairs of image pixels")
    try:
        from pycocotools import mask as coco_mask
    except ImportError as error:
        raise FreesamError('polygons need pycocotools: pip install "freesam[coco]"') from error
    # Two corners enclose nothing, and pycocotools would take them for a box.
    polygons = [part for part in polygons if len(part) >= 6]
    if not polygons:
        return {"size": size, "counts": [math.prod(size)]}
    return {
        "size": size,
        "counts": coco_mask.merge(coco_mask.frPyObjects(polygons, *size))["counts"].decode(),
    }


def _unpack(text: str) -> list[int]:
    """COCO's compressed run lengths: signed numbers, five bits a character, each less the last but one."""
    runs: list[int] = []
    value = shift = 0
    for code in text.encode():
        value |= ((code - 48) & 31) << shift
        shift += 5
        if not (code - 48) & 32:
            value -= (value >> (shift - 1)) << shift
            runs.append(value + (runs[-2] if len(runs) > 2 else 0))
            value = shift = 0
    return runs


def _deepest(mask: np.ndarray) -> tuple[int, int]:
    """The exact peak of the Euclidean distance transform, found without computing most of it."""
    rows, columns = np.flatnonzero(mask.any(1)), np.flatnonzero(mask.any(0))
    if not len(rows):
        raise FreesamError("an empty mask has no point inside it")
    inside = np.pad(mask[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1], 1)
    height, width = inside.shape
    row = np.arange(height, dtype=np.int32)[:, None]
    above = np.maximum.accumulate(np.where(inside, 0, row))
    below = np.minimum.accumulate(np.where(inside, height, row)[::-1])[::-1]
    vertical = np.minimum(row - above, below - row)

    # Depth changes by at most 1 a pixel, so a square whose corner is shallow can be dropped whole.
    side = 1 << (min(height, width) // 16).bit_length()
    reach = min(int(vertical.max()), width // 2)
    ys, xs = np.mgrid[:height:side, :width:side].reshape(2, -1)
    while True:
        offsets = np.arange(-reach, reach + 1)
        nearby = vertical[ys[:, None], (xs[:, None] + offsets).clip(0, width - 1)].astype(np.int64)
        depths = np.sqrt((nearby**2 + offsets**2).min(1))
        slack = 1.42 * (side - 1)
        hopeful = depths + slack >= depths.max()
        ys, xs = ys[hopeful], xs[hopeful]
        if side == 1:
            break
        reach, side = min(reach, math.ceil(depths.max() + slack)), side // 2
        ys = np.concatenate([ys, ys, ys + side, ys + side])
        xs = np.concatenate([xs, xs + side, xs, xs + side])
        within = (ys < height) & (xs < width)
        ys, xs = ys[within], xs[within]
    middle = np.argmin((ys - ys.mean()) ** 2 + (xs - xs.mean()) ** 2)  # of a ridge of equal depth
    return xs[middle] + columns[0] - 1, ys[middle] + rows[0] - 1
