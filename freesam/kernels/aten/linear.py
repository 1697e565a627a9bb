"""Weight-only int8: a layer's matrix is dequantized for each matmul, and activations stay fp16.

The smoothing and the rotation are folded into the dequantized matrix, which is smaller than the activations.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from freesam.kernels import reference
from freesam.kernels.operands import GELU, ROTATION, Activation, Norm, QueryKey, Smoothing, Weight
from freesam.kernels.reference.linear import activated
from freesam.kernels.reference.quantize import hadamard, rotate
from freesam.kernels.reference.query_key import adjust_


class Unrounded(NamedTuple):
    """Stands in for `Quantized`: rows [M, K], and the smoothing that their layer's matrix expects."""

    rows: Tensor
    smoothing: Smoothing


def layer_norm(x: Tensor, norm: Norm) -> Tensor:
    if norm.bias is None:  # in fp32: squares overflow fp16
        return reference.layer_norm(x, norm)
    return F.layer_norm(x, x.shape[-1:], norm.weight.to(x.dtype), norm.bias.to(x.dtype), norm.eps)


def quantize(x: Tensor, smoothing: Smoothing, norm: Norm | None = None) -> Unrounded:
    return Unrounded(x if norm is None else layer_norm(x, norm), smoothing)


class _Widening(NamedTuple):
    """The small tensors that turn an int8 matrix into one for rows that are neither smoothed nor rotated."""

    scales: Tensor  # [N, 1]
    rotations: Tensor  # [padded K / 64, 64, 64], each with its channels' gains
    bias: Tensor  # fp32 [N]: the smoothing's offset times the matrix

    @classmethod
    def of(cls, weight: Weight, smoothing: Smoothing, dtype: torch.dtype) -> "_Widening":
        assert weight.scales is not None
        gain, offset = smoothing
        typical = gain.abs().median()  # moved from the gains to the scales, to keep both in fp16's range
        gains = F.pad(gain / typical, (0, weight.values.shape[1] - len(gain))).view(-1, ROTATION, 1)
        return cls(
            (weight.scales[:, None] * typical).to(dtype),
            (gains * hadamard(gain.device)).to(dtype),
            (weight.values * rotate(offset[None])).sum(1) * weight.scales,
        )

    def matrix(self, values: Tensor) -> Tensor:
        """[N, padded K]."""
        blocks = (values * self.scales).unflatten(1, (-1, ROTATION)).permute(1, 2, 0)
        return torch.bmm(self.rotations, blocks).flatten(0, 1).T


def linear(
    x: Tensor | Unrounded,
    weight: Weight,
    bias: Tensor | None,
    *,
    dtype: torch.dtype,
    activation: Activation | None = None,
    residual: Tensor | None = None,
    query_key: QueryKey | None = None,
) -> Tensor:
    matrix = weight.values
    if isinstance(x, Unrounded):
        x, smoothing = x
        if (key := f"widening to {x.dtype}") not in weight.packed:
            weight.packed[key] = _Widening.of(weight, smoothing, x.dtype)
        widening = weight.packed[key]
        matrix = widening.matrix(weight.values)[:, : x.shape[1]]
        bias = widening.bias if bias is None else bias + widening.bias
    y = F.linear(x, matrix, None if bias is None else bias.to(x.dtype))
    y = adjust_(activated(y, activation), query_key).to(dtype)
    return y if residual is None else y.add_(residual)


def linear_quantize(
    x: Unrounded, weight: Weight, bias: Tensor, smoothing: Smoothing, *, activation: Activation = GELU
) -> Unrounded:
    return Unrounded(linear(x, weight, bias, dtype=x.rows.dtype, activation=activation), smoothing)
