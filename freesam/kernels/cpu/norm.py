"""The neck's convolutions."""

import torch
from torch import Tensor

from freesam.kernels import reference
from freesam.kernels.operands import Norm


def conv_norm(x: Tensor, weight: Tensor, norm: Norm, *, last: bool = False) -> Tensor:
    """The twin, one image at a time: that bounds its memory and fixes the order of its sums."""
    return torch.cat([reference.conv_norm(image, weight, norm, last=last) for image in x.split(1)])
