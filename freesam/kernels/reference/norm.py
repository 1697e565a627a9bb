"""LayerNorm, alone and after a convolution."""

import torch
import torch.nn.functional as F
from torch import Tensor

from freesam.kernels.operands import Norm


def layer_norm(x: Tensor, norm: Norm) -> Tensor:
    """Normalise the rows of x [M, K] in fp32; the result has x's dtype."""
    if norm.bias is None:
        return F.rms_norm(x.float(), x.shape[-1:], norm.weight.float(), norm.eps).to(x.dtype)
    return F.layer_norm(x.float(), x.shape[-1:], norm.weight.float(), norm.bias.float(), norm.eps).to(x.dtype)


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
    """A convolution of x [B, H, W, C] by weight [O, k, k, C], for odd k and padded, then a LayerNorm over O.

    Accumulators and statistics are fp32, because ViT-H overflows fp16. Returns [B, H / stride, W / stride, O]
    in x's dtype, or with `last` the encoder's output: fp32, with O as its second axis.
    """
    size, (_, height, width, _) = weight.shape[1], x.shape
    padded = F.pad(x.float(), (0, 0) + (size // 2,) * 4)
    # Matmuls, not conv2d, which cuDNN computes in TF32 by default.
    taps = [
        padded[:, i : i + height : stride, j : j + width : stride] for i in range(size) for j in range(size)
    ]
    y = F.linear(torch.cat(taps, -1), weight.float().flatten(1), bias)
    return after_convolution(y, norm, x.dtype, gelu, last)


def after_convolution(y: Tensor, norm: Norm, dtype: torch.dtype, gelu: bool, last: bool) -> Tensor:
    """The rest of `conv_norm`, from its fp32 sums [B, H, W, O]."""
    y = layer_norm(y, norm)
    y = F.gelu(y) if gelu else y
    return y.permute(0, 3, 1, 2).contiguous() if last else y.to(dtype)
