"""Matmuls and their epilogues."""

import torch
import torch.nn.functional as F
from torch import Tensor

from freesam.kernels.operands import Quantized, Smoothing, Weight
from freesam.kernels.reference.quantize import quantize

EXACT_DEPTH = 512
"""This many int8 x int8 terms sum to at most 2**23, which fp32 holds exactly. TF32 and bf16 hold any int8."""


def int8_matmul(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b.T` in int32, exactly, for int8 a [M, K] and b [N, K]. GPUs have no integer matmul in torch."""
    out = a.new_zeros(len(a), len(b), dtype=torch.int32)
    for left, right in zip(a.split(EXACT_DEPTH, 1), b.split(EXACT_DEPTH, 1), strict=True):
        out += F.linear(left.float(), right.float()).int()
    return out


def _matmul(x: Tensor | Quantized, weight: Weight) -> Tensor:
    if isinstance(x, Tensor):
        return F.linear(x.float(), weight.values.float())
    assert weight.scales is not None
    scales = x.scales.T.repeat_interleave(x.group, dim=1)[:, : x.values.shape[1]]
    return F.linear(x.values * scales, weight.values.float()) * weight.scales


def linear(
    x: Tensor | Quantized,
    weight: Weight,
    bias: Tensor | None,
    *,
    dtype: torch.dtype,
    gelu: bool = False,
    residual: Tensor | None = None,
) -> Tensor:
    """`gelu(x @ weight.T + bias) + residual` for x [M, K] and residual [M, N], as `dtype`."""
    y = _matmul(x, weight)
    if bias is not None:
        y = y + bias
    if gelu:
        y = F.gelu(y)
    if residual is not None:
        y = y + residual
    return y.to(dtype)


def linear_quantize(
    x: Quantized, weight: Weight, bias: Tensor, smoothing: Smoothing, group: int | None = None
) -> Quantized:
    """`quantize(gelu(x @ weight.T + bias))`: the first half of an MLP. Each backend picks its group."""
    return quantize(linear(x, weight, bias, dtype=torch.float32, gelu=True), smoothing, group=group)
