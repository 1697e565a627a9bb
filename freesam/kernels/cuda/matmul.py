"""The int8 and floating-point matmul, with everything that follows it fused as its epilogue."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from freesam.kernels.cuda.launch import launch, tile_for
from freesam.kernels.cuda.numerics import activate, load_hadamard, to_int8
from freesam.kernels.cuda.query_key import HEAD, adjusted, norm_arguments
from freesam.kernels.operands import (
    GELU,
    Activation,
    Quantized,
    QueryKey,
    Smoothing,
    Weight,
    padded_width,
    width_after,
)
from freesam.kernels.reference.quantize import hadamard
from freesam.kernels.reference.query_key import adjust_

GROUP = 128
"""Channels of the MLP's hidden activations that share a scale: a tile only knows its own maximum."""

WIDE = 3072
"""From this many outputs on, large tiles fill the GPU as evenly as small ones, and read less. So they do
after a wider MLP than this."""


@triton.jit
def _dequantized(
    y: tl.tensor,
    row_scales: tl.tensor,
    b_scales: tl.tensor,
    bias: tl.tensor,
    columns: tl.tensor,
    rows_inside: tl.tensor,
    inside: tl.tensor,
) -> tl.tensor:
    if b_scales is not None:
        y = y.to(tl.float32)
        if row_scales is not None:
            y *= tl.load(row_scales, rows_inside, 0.0)[:, None]
        y *= tl.load(b_scales + columns, inside, 0.0)[None, :]
    if bias is not None:
        y += tl.load(bias + columns, inside, 0.0).to(tl.float32)[None, :]
    return y


@triton.jit
def _requantize(
    y: tl.tensor,
    out_rows: tl.tensor,
    out_scales: tl.tensor,
    rotation: tl.tensor,
    row_inside: tl.tensor,
    first: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    """Rotate a tile of 128 smoothed columns and store it as one group of int8."""
    halves = tl.permute(tl.reshape(y.to(tl.float16), (y.shape[0], 2, 64)), (0, 2, 1))
    left, right = tl.split(halves)
    matrix = load_hadamard(rotation)
    left = tl.dot(left, matrix)
    right = tl.dot(right, matrix)
    peak = tl.max(tl.maximum(tl.abs(left), tl.abs(right)), 1)
    tl.store(out_scales, peak / 127, row_inside)
    columns = first + tl.arange(0, 64)[None, :]
    tl.store(out_rows + columns, to_int8(left, peak[:, None]), row_inside[:, None])
    columns += 64
    tl.store(out_rows + columns, to_int8(right, peak[:, None]), row_inside[:, None] & (columns < WIDTH))


@triton.jit
def linear_kernel(
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    a_scales: tl.tensor,
    b_scales: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    gain: tl.tensor,
    offset: tl.tensor,
    rotation: tl.tensor,
    out_scales: tl.tensor,
    head_norm: tl.tuple,
    angles: tl.tuple,
    M: int,
    B_ROW_STRIDE: tl.constexpr,
    B_COLUMN_STRIDE: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    HALVES: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    """If GATED, b has 2 N rows, and a has one scale per row. head_norm and angles: as for `adjusted`."""
    # Eight row tiles at a time sweep the columns, so that what runs together shares its operands in L2.
    band = tl.program_id(0) // (8 * tl.cdiv(N, BN))
    within = tl.program_id(0) % (8 * tl.cdiv(N, BN))
    band_height = tl.minimum(tl.cdiv(M, BM) - band * 8, 8)
    tile_n = within // band_height
    rows = (band * 8 + within % band_height) * BM + tl.arange(0, BM)
    columns = tile_n * BN + tl.arange(0, BN)
    row_inside = rows < M
    column_inside = columns < N
    depth = tl.arange(0, BK)
    a += (rows % M).to(tl.int64)[:, None] * K + depth[None, :]
    b += (columns % N).to(tl.int64)[None, :] * B_ROW_STRIDE + depth.to(tl.int64)[:, None] * B_COLUMN_STRIDE

    SUM: tl.constexpr = tl.int32 if a.dtype.element_ty == tl.int8 else tl.float32
    total = tl.zeros((BM, BN), tl.float32 if GROUP < K else SUM)
    gated = total
    if GROUP < K:
        scale = tl.load(a_scales + rows, row_inside, 0.0)
    for start in range(0, K, BK):
        if K % BK == 0:
            left = tl.load(a)
            right = tl.load(b)
        else:
            left = tl.load(a, depth[None, :] < K - start, 0)
            right = tl.load(b, depth[:, None] < K - start, 0)
        if GROUP < K:
            # Triton prefetches only a matmul's operands, so prefetch the scales by hand.
            following = tl.load(a_scales + tl.minimum(start + BK, K - 1) // GROUP * M + rows, row_inside, 0.0)
            total += tl.dot(left, right, out_dtype=SUM).to(tl.float32) * scale[:, None]
            scale = following
        else:
            total = tl.dot(left, right, total, input_precision="ieee", out_dtype=SUM)
        if GATED:
            right = tl.load(b + N * B_ROW_STRIDE, depth[:, None] < K - start, 0)
            gated = tl.dot(left, right, gated, input_precision="ieee", out_dtype=SUM)
        a += BK
        b += BK * B_COLUMN_STRIDE

    row_scales = None
    if a_scales is not None and GROUP >= K:
        row_scales = a_scales + rows
    y = _dequantized(total, row_scales, b_scales, bias, columns, row_inside, column_inside)
    if ACTIVATION is not None:
        y = activate(y, ACTIVATION, a.dtype.element_ty == tl.float32)
    if GATED:
        y *= _dequantized(gated, row_scales, b_scales, bias, N + columns, row_inside, column_inside)
    if len(head_norm) + len(angles) > 0:
        y = adjusted(y, rows, tile_n * BN // (N // 3), head_norm, angles, HALVES)
    starts = rows.to(tl.int64)[:, None] * WIDTH
    if out_scales is not None:
        y *= tl.load(gain + columns, column_inside, 0.0)[None, :]
        y += tl.load(offset + columns, column_inside, 0.0)[None, :]
        _requantize(y, out + starts, out_scales + tile_n * M + rows, rotation, row_inside, tile_n * BN, WIDTH)
    else:
        inside = row_inside[:, None] & column_inside[None, :]
        if residual is not None:
            y += tl.load(residual + starts + columns[None, :], inside, 0.0).to(tl.float32)
        tl.store(out + starts + columns[None, :], y, inside)


def _run(
    x: Tensor | Quantized,
    weight: Weight,
    bias: Tensor | None,
    out: Tensor | Quantized,
    activation: Activation | None,
    residual: Tensor | None = None,
    smoothing: Smoothing | None = None,
    query_key: QueryKey | None = None,
) -> None:
    a, a_scales, group = x if isinstance(x, Quantized) else (x.contiguous(), None, x.shape[1])
    values, out_scales, _ = out if isinstance(out, Quantized) else (out, None, 0)
    (m, k), n = a.shape, width_after(activation, len(weight.values))
    name, gated = activation or (None, False)
    assert not (gated and group < k)
    if out_scales is not None:
        kind = "linear_requantize"
    elif group < k:
        kind = "linear_grouped_deep" if k > WIDE else "linear_grouped"
    else:
        kind = f"linear_{8 * a.element_size()}"
        if n >= WIDE and a.dtype != torch.float32:
            kind += "_wide"
    tile, b = tile_for(kind, a.device), weight.values
    if gated:  # two tiles of columns, in the registers and the shared memory of one
        # At least two steps, so that the operands have buffers of their own: `kernels/fit.py` has the reason.
        tile = tile._replace(m=tile.m // 2, k=max(16, min(tile.k, triton.next_power_of_2(k)) // 2))
    head_norm, angles = (None, None) if query_key is None else query_key[1:]
    if query_key is not None:  # a tile is one head
        tile = tile._replace(n=HEAD)
    turning = () if angles is None else (angles.table.contiguous(), len(angles.table))
    if b.dtype == torch.float32 and m >= 256:
        b = b.T.contiguous().T  # contiguous outputs avoid shared-memory bank conflicts in the multiply-adds
    launch(
        linear_kernel,
        (triton.cdiv(m, tile.m) * triton.cdiv(n, tile.n),),
        tile,
        *(a, b, values, a_scales, weight.scales, bias),
        None if residual is None else residual.contiguous(),
        *(smoothing or (None, None)),
        None if out_scales is None else hadamard(a.device, torch.float16),
        *(out_scales, norm_arguments(head_norm), turning, m, *b.stride()),
        N=n,
        K=k,
        WIDTH=values.shape[1],
        GROUP=group,
        ACTIVATION=name,
        GATED=gated,
        HALVES=angles is not None and angles.halves,
        BM=tile.m,
        BN=tile.n,
        BK=math.gcd(tile.k, group) if group < k else tile.k,
    )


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
    rows = len(x.values if isinstance(x, Quantized) else x)
    out = weight.values.new_empty((rows, width_after(activation, len(weight.values))), dtype=dtype)
    fused = query_key if query_key is not None and query_key.size == HEAD else None
    _run(x, weight, bias, out, activation, residual, query_key=fused)
    return adjust_(out, query_key) if fused is None else out


def int8_matmul(a: Tensor, b: Tensor) -> Tensor:
    out = a.new_empty((len(a), len(b)), dtype=torch.int32)
    _run(a, Weight(b.contiguous()), None, out, None)
    return out


def linear_quantize(
    x: Quantized, weight: Weight, bias: Tensor, smoothing: Smoothing, *, activation: Activation = GELU
) -> Quantized:
    width = padded_width(width_after(activation, len(weight.values)))
    out = Quantized.empty(len(x.values), width, GROUP, x.values.device)
    _run(x, weight, bias, out, activation, smoothing=smoothing)
    return out
