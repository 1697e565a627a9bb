"""Filling small holes and specks in low-resolution logits. Only the masks' outlines go to the host."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from freesam.kernels.transfer import to_device, to_numpy
from freesam.masks import spans

_MARGIN = 10.0  # how far past the threshold a filled logit lies


def filled(logits: Tensor, threshold: float, hole_area: float, speck_area: float) -> Tensor:
    """Logits [..., h, w] without regions of at most these areas off and on the masks. A corner connects.

    Holes and specks are both found in the logits as given.
    """
    result = logits
    for most, side, margin in ((hole_area, torch.le, _MARGIN), (speck_area, torch.gt, -_MARGIN)):
        if most > 0 and logits.numel():
            small = _in_small_regions(side(logits, threshold), most)
            result = result.flatten().index_fill(0, small, threshold + margin).view(logits.shape)
    return result


def _in_small_regions(masks: Tensor, most: float) -> Tensor:
    """The flat indices of the true pixels whose region has at most this area."""
    height, width = masks.shape[-2:]
    rows = F.pad(masks.reshape(-1, width), (1, 1))
    (changes,) = to_numpy((rows[:, 1:] != rows[:, :-1]).flatten().nonzero())
    row, ends = np.divmod(changes.reshape(-1, 2), width + 1)
    row = row[:, 0]
    # All the masks as one, with an empty row after each. These spans run along rows.
    region = spans.islands(np.column_stack([row + row // height, ends]))
    small = np.bincount(region, ends[:, 1] - ends[:, 0])[region] <= most
    _, indices = spans.ranges(*(ends[small] + row[small, None] * width).T)
    return to_device(indices, masks.device)
