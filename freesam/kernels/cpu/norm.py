"""Convolutions with a LayerNorm."""

import torch
import torch.nn.functional as F
from torch import Tensor

from freesam.kernels import reference
from freesam.kernels.cpu.floats import onednn_missing
from freesam.kernels.cpu.native.library import plain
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
    """One image at a time, which bounds the memory and fixes the accumulation order."""
    margins = [weight.shape[1] // 2] * 2

    def one(image: Tensor) -> Tensor:
        if onednn_missing():
            return reference.conv_norm(image, weight, norm, bias=bias, stride=stride, gelu=gelu, last=last)
        # oneDNN reads the taps in place. On one thread, torch's conv2d would choose another library.
        planes, filters = (y.float().permute(0, 3, 1, 2) for y in (image, weight))
        y = torch.mkldnn_convolution(planes, filters, plain(bias), margins, [stride] * 2, [1, 1], 1)
        y = reference.layer_norm(y.permute(0, 2, 3, 1), norm)
        y = F.gelu(y) if gelu else y
        return y.permute(0, 3, 1, 2).contiguous() if last else y.to(x.dtype)

    return torch.cat(list(map(one, x.split(1))))
