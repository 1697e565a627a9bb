"""Matmuls and their epilogues."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from freesam.kernels.operands import GELU, Activation, Norm, Quantized, QueryKey, Smoothing, Weight
from freesam.kernels.reference.norm import layer_norm
from freesam.kernels.reference.quantize import quantize
from freesam.kernels.reference.query_key import adjust_

EXACT_DEPTH = 512
"""This many int8 x int8 terms sum to at most 2**23, which fp32 holds exactly. TF32 and bf16 hold any int8."""

_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "tanh_gelu": partial(F.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "silu": F.silu,
}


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


def activated(y: Tensor, activation: Activation | None) -> Tensor:
    if activation is None:
        return y
    if activation.gated:
        gate, value = y.chunk(2, -1)
        return _FUNCTIONS[activation.name](gate) * value
    return _FUNCTIONS[activation.name](y)


def linear(
    x: Tensor | Quantized,
    weight: Weight,
    bias: Tensor | None,
    *,
    dtype: torch.dtype,
    activation: Activation | None = None,
    residual: Tensor | None = None,
    query_key: QueryKey | None = None,
) -> Tensor:
    """`activation(x @ weight.T + bias) + residual` for x [M, K] and residual [M, N], as `dtype`.

    With `query_key`, the result is q, k and v, and there is no activation and no residual.
    """
    y = _matmul(x, weight)
    if bias is not None:
        y = y + bias
    y = adjust_(activated(y, activation), query_key)
    if residual is not None:
        y = y + residual
    return y.to(dtype)


def linear_quantize(
    x: Quantized,
    weight: Weight,
    bias: Tensor,
    smoothing: Smoothing,
    group: int | None = None,
    *,
    activation: Activation = GELU,
) -> Quantized:
    """`quantize(activation(x @ weight.T + bias))`: an MLP's first half. Each backend picks its group."""
    return quantize(
        linear(x, weight, bias, dtype=torch.float32, activation=activation), smoothing, group=group
    )


def max_pooled(x: Tensor) -> Tensor:
    """The maximum of each 2 x 2 patch of x [B, H, W, ...], whose H and W are even."""
    rows = torch.maximum(x[:, 0::2], x[:, 1::2])
    return torch.maximum(rows[:, :, 0::2], rows[:, :, 1::2])


def norm_linear(x: Tensor, norm: Norm, weight: Weight, bias: Tensor, *, pooled: bool = False) -> Tensor:
    """`norm(x) @ weight.T + bias` for x [..., K] of the weight's dtype. With `pooled`, `max_pooled` of it."""
    y = linear(layer_norm(x, norm), weight, bias, dtype=x.dtype)
    return max_pooled(y) if pooled else y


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
    """`x + gelu(norm(x) @ first.T + first_bias) @ second.T + bias` for x [..., K] of the weights' dtype.

    ReLU may take the place of GELU, and `residual` that of the first x.
    """
    hidden = linear(layer_norm(x, norm), first, first_bias, dtype=x.dtype, activation=None if relu else GELU)
    added = x if residual is None else residual
    return linear(hidden.relu() if relu else hidden, second, bias, dtype=x.dtype, residual=added)


def stem(images: Tensor, weight: Tensor, added: Tensor) -> Tensor:
    """A convolution of images [B, 3, 4 H, 4 W] by weight [C, 3, 8, 8], plus `added` [H, W, C]: [B, H, W, C].

    Its stride is 4, and its padding is 4 above and to the left. A 7 x 7 one with padding 3 is the same, with
    zeros as its first row and column. All tensors have one dtype.
    """
    patches = F.pad(images, (4, 0, 4, 0)).unfold(2, 8, 4).unfold(3, 8, 4).permute(0, 2, 3, 1, 4, 5)
    return (F.linear(patches.flatten(3).float(), weight.flatten(1).float()) + added).to(images.dtype)
