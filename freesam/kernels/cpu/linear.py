"""Matmuls, with the epilogue applied to each slice of rows while it is in the cache."""

from collections.abc import Callable

import torch
from torch import Tensor

from freesam.kernels.cpu import floats, int8, narrow
from freesam.kernels.cpu.native import int8 as native
from freesam.kernels.cpu.native import narrow as native_narrow
from freesam.kernels.cpu.native.library import Library
from freesam.kernels.cpu.quantize import quantize_slices, row_slices
from freesam.kernels.operands import GELU, Activation, Quantized, QueryKey, Smoothing, Weight, width_after
from freesam.kernels.reference.linear import activated
from freesam.kernels.reference.query_key import adjust_


def _float_affine(x: Tensor, weight: Weight, bias: Tensor | None) -> Callable[[slice], Tensor]:
    dtype = floats.matmul_dtype(x, weight.values)
    matrix = weight.values.to(dtype)

    def affine(part: slice) -> Tensor:
        y = floats.matmul(x[part].to(dtype), matrix).float()
        return y if bias is None else y.add_(bias)

    return affine


def _int8_affine(x: Quantized, weight: Weight, bias: Tensor | None) -> Callable[[slice], Tensor]:
    matmul = int8.matmul_of(weight)

    def affine(part: slice) -> Tensor:
        values, scales = x.values[part], x.scales[:, part, None]
        if len(scales) == 1:
            y = matmul(values)
            return y.mul_(scales[0]) if bias is None else torch.addcmul(bias, y, scales[0], out=y)
        # Only other backends produce groups. Each group takes its own matmul, with the others zeroed.
        group = torch.arange(values.shape[1], device=values.device) // x.group
        y = torch.stack([matmul(values * (group == i)) * scale for i, scale in enumerate(scales)]).sum(0)
        return y if bias is None else y.add_(bias)

    return affine


def _native_for(x: Quantized, weight: Weight) -> Library | None:
    return int8.native_for(x.values, weight.values) if len(x.scales) == 1 else None


@torch.no_grad()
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
    """`activation(x @ weight.T + bias) + residual` for x [M, K] and residual [M, N], as `dtype`."""
    if isinstance(x, Quantized) and (built := _native_for(x, weight)):
        return native.linear(built, x, weight, bias, activation, residual, query_key).to(dtype)
    if isinstance(x, Tensor) and not (activation or query_key) and (built := narrow.native_for(x, weight)):
        return native_narrow.linear(built, x, None, weight, bias, residual=residual).to(dtype)
    if isinstance(x, Tensor):
        rows, affine = len(x), _float_affine(x, weight, bias)
    else:
        rows, affine = len(x.values), _int8_affine(x, weight, bias)
    out = weight.values.new_empty(rows, width_after(activation, len(weight.values)), dtype=dtype)
    for part in row_slices(rows):
        y = activated(affine(part), activation)
        if residual is None:
            out[part] = y
        else:
            torch.add(y, residual[part], out=out[part])
    return adjust_(out, query_key)


@torch.no_grad()
def linear_quantize(
    x: Quantized, weight: Weight, bias: Tensor, smoothing: Smoothing, *, activation: Activation = GELU
) -> Quantized:
    """`quantize(activation(x @ weight.T + bias))` with one scale per row. The floats are never all stored."""
    if built := _native_for(x, weight):
        return native.linear_quantize(built, x, weight, bias, smoothing, activation)
    affine = _int8_affine(x, weight, bias)
    return quantize_slices(lambda part: activated(affine(part), activation), len(x.values), smoothing)
