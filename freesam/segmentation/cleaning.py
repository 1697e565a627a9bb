"""Dropping duplicate masks."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torchvision.ops import nms

from freesam.masks.records import Mask


def suppress(boxes: ArrayLike, scores: ArrayLike, threshold: float) -> list[int]:
    """The indices of the XYXY boxes that NMS keeps, best first."""
    corners, ranks = (torch.from_numpy(np.asarray(x, np.float32)) for x in (boxes, scores))
    return nms(corners.reshape(-1, 4), ranks, threshold).tolist()


def without_duplicates(masks: list[Mask], scores: ArrayLike, threshold: float) -> list[Mask]:
    return [masks[i] for i in suppress([mask.corners for mask in masks], scores, threshold)]
