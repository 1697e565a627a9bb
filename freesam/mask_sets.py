"""Sets of candidate masks on the host: dropping duplicates, and cleaning up small regions."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from freesam.io.rle import run_lengths, to_mask
from freesam.kernels.mask_frame import Place, column_edges
from freesam.stock import amg


class Found(NamedTuple):
    """A mask, in the whole image's pixels. Boxes are XYXY."""

    runs: np.ndarray
    box: list[int]  # of the outermost pixels
    score: float
    point: list[float]
    stability: float
    crop: list[int]


def suppress(boxes: np.ndarray | Sequence[list[int]], scores: np.ndarray, threshold: float) -> list[int]:
    """The indices that torchvision's NMS keeps on a CPU, in its order. Importing it would take seconds."""
    left = np.argsort(-scores.astype(np.float32), kind="stable")
    corners = np.asarray(boxes, np.float32).reshape(-1, 4)[left].T
    table = np.vstack([corners, (corners[2] - corners[0]) * (corners[3] - corners[1])])
    kept, limit = [], np.full(1, threshold, np.float64)
    with np.errstate(invalid="ignore"):  # two boxes without area give NaN, and both stay
        while len(left):
            kept.append(int(left[0]))
            sides = np.minimum(table[2:4], table[2:4, :1]) - np.maximum(table[:2], table[:2, :1])
            np.maximum(sides, 0, out=sides)
            shared = sides[0] * sides[1]
            gone = shared / (table[4, 0] + table[4] - shared) > limit
            gone[0] = True
            stay = (~gone).nonzero()[0]
            left, table = left[stay], table.take(stay, 1)
    return kept


def _cleaned(found: Found, size: tuple[int, int], least: int) -> Found:
    """The mask without holes and islands of under `least` pixels; `found` itself if it has none."""
    x0, y0, x1, y1 = found.box
    # A margin of `least` pixels or more is no hole, just as the background that it was cut from is none.
    wide, high = int(least // (y1 - y0 + 1)) + 1, int(least // (x1 - x0 + 1)) + 1
    # Even, since OpenCV numbers regions by 2 x 2 blocks, and that order decides between equal islands.
    top, left = max(y0 - high, 0) & ~1, max(x0 - wide, 0) & ~1
    part = np.ascontiguousarray(to_mask(found.runs, size)[top : y1 + 1 + high, left : x1 + 1 + wide])
    part, filled = amg.remove_small_regions(part, least, "holes")
    part, removed = amg.remove_small_regions(part, least, "islands")
    if not (filled or removed):
        return found
    x, y = left + np.flatnonzero(part.any(0)), top + np.flatnonzero(part.any(1))
    runs = run_lengths(column_edges(part, Place(top, left, size[0])), size[0] * size[1])
    return found._replace(runs=runs, box=[int(x[0]), int(y[0]), int(x[-1]), int(y[-1])])


def without_small_regions(
    masks: list[Found], size: tuple[int, int], least: int, threshold: float
) -> list[Found]:
    """Clean every mask, then drop the new duplicates, preferring masks that needed no cleaning."""
    cleaned = [_cleaned(found, size, least) for found in masks]
    untouched = np.array([new is old for new, old in zip(cleaned, masks, strict=True)])
    return [cleaned[i] for i in suppress([found.box for found in cleaned], untouched, threshold)]
