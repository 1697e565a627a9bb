"""Convolutions with a LayerNorm."""

from functools import partial

import torch
from torch import Tensor

from freesam.kernels import reference
from freesam.kernels.operands import Norm


def conv_norm(
    x: Tensor,
    weight: Tensor,
    norm: Norm,
    *,
    bias: Tensor | None = None,
    stride: int = 1,
    gelu: bool = False,
    last: bool = False,
) -> Tensor:
    """The reference, one image at a time, which bounds its memory and fixes its accumulation order."""
    one = partial(reference.conv_norm, bias=bias, stride=stride, gelu=gelu, last=last)
    return torch.cat([one(image, weight, norm) for image in x.split(1)])
