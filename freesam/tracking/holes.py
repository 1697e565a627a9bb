"""Filling a tracked mask's small holes, as Meta's video predictor does with its CUDA extension."""

from torch import Tensor

from freesam.models.sam2.video.follower import HOLE_AREA
from freesam.segmentation.regions import filled


def without_holes(logits: Tensor, area: float = HOLE_AREA) -> Tensor:
    return filled(logits, 0.0, area, 0, margin=0.1)
