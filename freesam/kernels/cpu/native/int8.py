"""Quantization and int8 matmuls in the native library, with the same contracts as the reference."""

import torch
from torch import Tensor

from freesam.kernels.cpu.native.library import Library, all_sized, empty, plain, require
from freesam.kernels.operands import (
    Activation,
    Norm,
    Quantized,
    QueryKey,
    Smoothing,
    Weight,
    padded_width,
    width_after,
)

_FUNCTIONS = (None, "gelu", "tanh_gelu", "quick_gelu", "silu")  # in the order of `Function` in rows.h


def _quantized(rows: int, channels: int) -> Quantized:
    width = padded_width(channels)
    return Quantized(empty(rows, width, dtype=torch.int8), empty(1, rows), width)


def quantize(library: Library, x: Tensor, smoothing: Smoothing, norm: Norm | None) -> Quantized:
    (rows, channels), threads = x.shape, torch.get_num_threads()
    weight, bias, eps = norm or (None, None, 0.0)
    require(all_sized(channels, weight, bias, *smoothing))
    out = _quantized(rows, channels)
    operands = map(plain, (x, weight, bias, *smoothing))
    library.call(
        "quantize", *operands, float(eps), *out[:2], empty(threads, out.group), rows, channels, threads
    )
    return out


def _multiply(
    library: Library, function: str, a: Tensor, b: Tensor, *rest: Tensor | int | float | None
) -> None:
    require(a.shape[1] == b.shape[1] and a.dtype == b.dtype == torch.int8)
    sizes = len(a), len(b), a.shape[1], torch.get_num_threads()
    workspace = empty(library.call("product_workspace", *sizes), dtype=torch.uint8)
    library.call(function, a.contiguous(), b.contiguous(), *sizes, workspace, *rest)


def int8_matmul(library: Library, a: Tensor, b: Tensor) -> Tensor:
    out = empty(len(a), len(b), dtype=torch.int32)
    _multiply(library, "int8_product", a, b, out)
    return out


def _dequantization(x: Quantized, weight: Weight, bias: Tensor | None) -> list[Tensor | None]:
    require(all_sized(len(x.values), x.scales) and all_sized(len(weight.values), weight.scales, bias))
    require(weight.scales is not None)
    return [plain(part) for part in (x.scales, weight.scales, bias)]


def _activation(activation: Activation | None, channels: int) -> tuple[int, int]:
    name, gated = activation or (None, False)
    require(not (gated and channels % 2))
    return _FUNCTIONS.index(name), gated


def _query_key(query_key: QueryKey | None, channels: int) -> tuple[Tensor | int | float | None, ...]:
    """The fields of `QueryKey` in rows.h."""
    size, norm, angles = query_key or (0, None, None)
    weight, bias, eps = norm or (None, None, 0.0)
    table, halves = (None, False) if angles is None else (angles.table, angles.halves)
    tokens = 0 if table is None else len(table)
    require(query_key is None or (size > 0 and channels % (3 * size) == 0))
    require(all_sized(2 * size, weight, bias) and all_sized(tokens * size, table))
    require(angles is None or (tokens > 0 and size % 2 == 0))
    return size, plain(weight), plain(bias), float(eps), plain(table), tokens, halves


def linear(
    library: Library,
    x: Quantized,
    weight: Weight,
    bias: Tensor | None,
    activation: Activation | None,
    residual: Tensor | None,
    query_key: QueryKey | None = None,
) -> Tensor:
    """In fp32, for x with one scale per row."""
    out = empty(len(x.values), width_after(activation, len(weight.values)))
    added = None if residual is None else plain(residual.expand_as(out))
    steps = *_activation(activation, len(weight.values)), added, *_query_key(query_key, out.shape[1])
    _multiply(library, "linear", x.values, weight.values, *_dequantization(x, weight, bias), *steps, out)
    return out


def linear_quantize(
    library: Library, x: Quantized, weight: Weight, bias: Tensor, smoothing: Smoothing, activation: Activation
) -> Quantized:
    width = width_after(activation, len(weight.values))
    require(all_sized(width, *smoothing))
    out, vectors = _quantized(len(x.values), width), _dequantization(x, weight, bias)
    steps = *_activation(activation, len(weight.values)), *map(plain, smoothing)
    _multiply(library, "linear_quantize", x.values, weight.values, *vectors, *steps, *out[:2])
    return out
