"""Dropping duplicate masks, and removing small holes and islands."""

from dataclasses import replace

import numpy as np
import torch
from numpy.typing import ArrayLike
from segment_anything.utils import amg
from torchvision.ops import nms

from freesam.kernels.mask_frame import Place, column_edges
from freesam.masks.records import Mask
from freesam.masks.rle import run_lengths, to_mask


def suppress(boxes: ArrayLike, scores: ArrayLike, threshold: float) -> list[int]:
    """The indices of the XYXY boxes that NMS keeps, best first."""
    corners, ranks = (torch.from_numpy(np.asarray(x, np.float32)) for x in (boxes, scores))
    return nms(corners.reshape(-1, 4), ranks, threshold).tolist()


def without_duplicates(masks: list[Mask], scores: ArrayLike, threshold: float) -> list[Mask]:
    return [masks[i] for i in suppress([mask.corners for mask in masks], scores, threshold)]


def without_small_regions(mask: Mask, size: tuple[int, int], least: float) -> Mask:
    """The mask without holes and islands of under `least` pixels; `mask` itself if it has none."""
    x0, y0, x1, y1 = mask.corners
    # A margin of at least `least` pixels cannot count as a hole, just like the background it was cut from.
    wide, high = int(least // (y1 - y0 + 1)) + 1, int(least // (x1 - x0 + 1)) + 1
    # Even, since OpenCV numbers regions by 2 x 2 blocks, and that order decides between equal islands.
    top, left = max(y0 - high, 0) & ~1, max(x0 - wide, 0) & ~1
    part = np.ascontiguousarray(to_mask(mask.runs, size)[top : y1 + 1 + high, left : x1 + 1 + wide])
    part, filled = amg.remove_small_regions(part, least, "holes")
    part, removed = amg.remove_small_regions(part, least, "islands")
    if not (filled or removed):
        return mask
    x, y = (left + np.flatnonzero(part.any(0))).tolist(), (top + np.flatnonzero(part.any(1))).tolist()
    runs = run_lengths(column_edges(part, Place(top, left, size[0])), size[0] * size[1])
    return replace(mask, runs=runs, bbox=[x[0], y[0], x[-1] - x[0], y[-1] - y[0]])
