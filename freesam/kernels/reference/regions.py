"""Finding a mask's small connected regions. Only its outline goes to the host."""

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from freesam.kernels.transfer import to_device, to_numpy
from freesam.masks import spans


def small_regions(masks: Tensor, most: float) -> Tensor:
    """Those true pixels of masks [..., h, w] whose region has at most this area. A corner connects."""
    height, width = masks.shape[-2:]
    rows = F.pad(masks.reshape(-1, width), (1, 1))
    (changes,) = to_numpy((rows[:, 1:] != rows[:, :-1]).flatten().nonzero())
    row, ends = np.divmod(changes.reshape(-1, 2), width + 1)
    row = row[:, 0]
    # All the masks as one, with an empty row after each. These spans run along rows.
    region = spans.islands(np.column_stack([row + row // height, ends]))
    small = np.bincount(region, ends[:, 1] - ends[:, 0])[region] <= most
    _, indices = spans.ranges(*(ends[small] + row[small, None] * width).T)
    return (
        masks.new_zeros(masks.numel())
        .index_fill_(0, to_device(indices, masks.device), True)
        .view(masks.shape)
    )
