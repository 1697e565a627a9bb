"""What the accuracy scripts share: COCO's masks and points, IoU, and an exact fp32 reference."""

import contextlib
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from freesam.accuracy.annotations import AnnotatedImage, inner_point


def masks_and_points(entry: AnnotatedImage) -> tuple[np.ndarray, np.ndarray]:
    """Each object's mask, [N, H, W], and the point farthest inside it, [N, 2]."""
    masks = np.array([entry.mask(index) for index in range(len(entry.boxes))], order="C")
    return masks, np.array([inner_point(mask) for mask in masks], float)


def mask_iou(a: Tensor, b: Tensor) -> list[float]:
    """IoU of each pair of masks. Two empty masks have an IoU of 1."""
    union = (a | b).sum((1, 2))
    return torch.where(union > 0, (a & b).sum((1, 2)) / union, 1.0).tolist()


@contextlib.contextmanager
def without_tf32() -> Iterator[None]:
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    before = matmul.allow_tf32, cudnn.allow_tf32
    matmul.allow_tf32 = cudnn.allow_tf32 = False
    try:
        yield
    finally:
        matmul.allow_tf32, cudnn.allow_tf32 = before
