"""Hiera's stem, and the fused layers of its early stages, which keep fp16 weights in an int8 model."""

import torch
from torch import Tensor

from freesam.kernels import reference
from freesam.kernels.cpu.native import library
from freesam.kernels.cpu.native import narrow as native
from freesam.kernels.operands import Norm, Weight

WIDEST = 288
"""Stage 2 of Hiera large. A wider layer's matrices and block of tokens would not stay in the cache."""


def fits(weights: torch.dtype, rows: torch.dtype, channels: int) -> bool:
    """fp32 rows meet fp16 weights only in an int8 model, which can afford to multiply them in 16 bits."""
    return (weights, rows) == (torch.float16, torch.float32) and 0 < channels <= WIDEST


def native_for(x: Tensor, weight: Weight) -> library.Library | None:
    return library.current() if x.numel() and fits(weight.values.dtype, x.dtype, x.shape[-1]) else None


def norm_linear(x: Tensor, norm: Norm, weight: Weight, bias: Tensor, *, pooled: bool = False) -> Tensor:
    if built := native_for(x, weight):
        return native.linear(built, x, norm, weight, bias, pooled=pooled)
    return reference.norm_linear(x, norm, weight, bias, pooled=pooled)


def mlp(
    x: Tensor,
    norm: Norm,
    first: Weight,
    first_bias: Tensor,
    second: Weight,
    bias: Tensor,
    *,
    relu: bool = False,
    residual: Tensor | None = None,
) -> Tensor:
    if not relu and residual is None and (built := native_for(x, first)):
        return native.mlp(built, x, norm, first, first_bias, second, bias)
    return reference.mlp(x, norm, first, first_bias, second, bias, relu=relu, residual=residual)


def norm_attention(
    x: Tensor, norm: Norm, weight: Weight, bias: Tensor, heads: int, window: int, scale: float, pooled: bool
) -> Tensor:
    if built := native_for(x, weight):
        return native.norm_attention(built, x, norm, weight, bias, heads, window, scale, pooled)
    return reference.norm_attention(x, norm, weight, bias, heads, window, scale, pooled)


def stem(images: Tensor, weight: Tensor, added: Tensor) -> Tensor:
    if images.numel() and (built := library.current()):
        return native.stem(built, images, weight, added).to(images.dtype)
    return reference.stem(images, weight, added)
