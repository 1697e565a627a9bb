"""What the accuracy scripts share: COCO's masks and points, IoU, and an exact fp32 reference."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from freesam.accuracy.annotations import AnnotatedImage, inner_point

MATCH = 0.9  # the IoU at which two automatic masks count as the same


def masks_and_points(entry: AnnotatedImage) -> tuple[np.ndarray, np.ndarray]:
    """Each object's mask, [N, H, W], and the point farthest inside it, [N, 2]."""
    masks = np.array([entry.mask(index) for index in range(len(entry.boxes))], order="C")
    return masks, np.array([inner_point(mask) for mask in masks], float)


def mask_iou(a: Tensor, b: Tensor) -> list[float]:
    """IoU of each pair of masks. Two empty masks have an IoU of 1."""
    union = (a | b).sum((1, 2))
    return torch.where(union > 0, (a & b).sum((1, 2)) / union, 1.0).tolist()


def best_matches(a: list[Any], b: list[Any], device: torch.device) -> tuple[list[float], list[float]]:
    """For each record of either list, its mask's best IoU with one of the other list."""
    if not (a and b):
        return [0.0] * len(a), [0.0] * len(b)
    x, y = (
        torch.from_numpy(np.stack([record["segmentation"] for record in side])).to(device).flatten(1).float()
        for side in (a, b)
    )
    shared = x @ y.T
    union = x.sum(1)[:, None] + y.sum(1) - shared
    iou = torch.where(union > 0, shared / union, 1.0)
    return iou.amax(1).tolist(), iou.amax(0).tolist()


@contextlib.contextmanager
def without_tf32() -> Iterator[None]:
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    before = matmul.allow_tf32, cudnn.allow_tf32
    matmul.allow_tf32 = cudnn.allow_tf32 = False
    try:
        yield
    finally:
        matmul.allow_tf32, cudnn.allow_tf32 = before
