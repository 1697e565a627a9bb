"""Convolutions with a LayerNorm."""

import torch
from torch import Tensor

from freesam.kernels import reference
from freesam.kernels.cpu.floats import onednn_missing
from freesam.kernels.cpu.native.library import plain
from freesam.kernels.operands import Norm
from freesam.kernels.reference.norm import after_convolution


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
    """One image at a time, which bounds the memory and fixes the accumulation order."""
    margins = [weight.shape[1] // 2] * 2

    def one(image: Tensor) -> Tensor:
        if onednn_missing():
            return reference.conv_norm(image, weight, norm, bias=bias, stride=stride, gelu=gelu, last=last)
        # oneDNN reads the taps in place. On one thread, torch's conv2d would choose another library.
        planes, filters = (y.float().permute(0, 3, 1, 2) for y in (image, weight))
        y = torch.mkldnn_convolution(planes, filters, plain(bias), margins, [stride] * 2, [1, 1], 1)
        return after_convolution(y.permute(0, 2, 3, 1), norm, x.dtype, gelu, last)

    return torch.cat(list(map(one, x.split(1))))
