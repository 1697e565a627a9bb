"""Finding prompts with one clear answer. An ambiguous one flips on any rounding, and so measures nothing."""

import torch
from torchvision.ops import nms

from freesam.accuracy.probe import Probe
from freesam.stock import amg

_POINTS_A_SIDE = 6
_MOST_OBJECTS = 16
_MIN_PREDICTED_IOU = 0.85
_MIN_STABILITY = 0.9
_MIN_AREA = 0.002  # of the image: in a smaller mask, a few edge pixels decide the IoU
_SAME_BOX_IOU = 0.7


def clear_objects(reference: Probe) -> tuple[torch.Tensor, torch.Tensor]:
    """Objects that the reference is sure of in its image: N x 4 XYXY boxes and their N x H x W bool masks."""
    height, width = reference.size
    threshold = reference.sam.mask_threshold
    grid = torch.from_numpy(amg.build_point_grid(_POINTS_A_SIDE) * (width, height)).float()
    logits, scores = reference.from_points(grid)
    sure = (scores >= _MIN_PREDICTED_IOU) & _is_clear(logits, threshold)
    if not sure.any():
        return grid.new_empty(0, 4), torch.empty(0, height, width, dtype=torch.bool)

    # The corners are inclusive pixels of a map a quarter of the image's size.
    boxes = 4 * (amg.batched_mask_to_box(logits[sure] > threshold) + grid.new_tensor([0, 0, 1, 1]))
    boxes = boxes[nms(boxes, scores[sure], _SAME_BOX_IOU)[:_MOST_OBJECTS]]
    logits = reference.from_boxes(boxes)
    sure = _is_clear(logits, threshold)
    return boxes[sure], logits[sure] > threshold


def _is_clear(logits: torch.Tensor, threshold: float) -> torch.Tensor:
    """Which of N x H x W logits give a sizeable mask that hardly changes when they shift by 1."""
    stable = amg.calculate_stability_score(logits, threshold, 1.0) >= _MIN_STABILITY
    return stable & ((logits > threshold).float().mean((1, 2)) >= _MIN_AREA)
