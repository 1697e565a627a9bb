"""Convolutions with a LayerNorm."""

from typing import Any

import torch
from torch import Tensor

from freesam.kernels import reference
from freesam.kernels.operands import Norm


def conv_norm(x: Tensor, weight: Tensor, norm: Norm, **options: Any) -> Tensor:
    """The reference, one image at a time, which bounds its memory and fixes its accumulation order."""
    return torch.cat([reference.conv_norm(image, weight, norm, **options) for image in x.split(1)])
