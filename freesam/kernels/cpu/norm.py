"""The neck's convolutions."""

import torch
from torch import Tensor

from freesam.kernels import reference
from freesam.kernels.operands import Norm


def conv_norm(x: Tensor, weight: Tensor, norm: Norm, *, last: bool = False) -> Tensor:
    """The reference, one image at a time, which bounds its memory and fixes its accumulation order."""
    return torch.cat([reference.conv_norm(image, weight, norm, last=last) for image in x.split(1)])
