"""The int8 and floating-point matmul, with everything that follows it fused as its epilogue."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from freesam.kernels.cuda.launch import launch, tile_for
from freesam.kernels.cuda.numerics import gelu, load_hadamard, to_int8
from freesam.kernels.operands import Quantized, Smoothing, Weight, padded_width
from freesam.kernels.reference.quantize import hadamard

GROUP = 128
"""Channels of the MLP's hidden activations that share a scale: a tile only knows its own maximum."""

WIDE = 3072
"""From this many outputs on, large tiles fill the GPU as evenly as small ones, and read less."""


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
    M: int,
    B_ROW_STRIDE: tl.constexpr,
    B_COLUMN_STRIDE: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    GELU: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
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
        a += BK
        b += BK * B_COLUMN_STRIDE

    y = total
    if a_scales is not None:
        y = y.to(tl.float32)
        if GROUP >= K:
            y *= tl.load(a_scales + rows, row_inside, 0.0)[:, None]
        y *= tl.load(b_scales + columns, column_inside, 0.0)[None, :]
    if bias is not None:
        y += tl.load(bias + columns, column_inside, 0.0).to(tl.float32)[None, :]
    if GELU:
        y = gelu(y, a.dtype.element_ty == tl.float32)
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
    gelu: bool,
    residual: Tensor | None = None,
    smoothing: Smoothing | None = None,
) -> None:
    a, a_scales, group = x if isinstance(x, Quantized) else (x.contiguous(), None, x.shape[1])
    values, out_scales, _ = out if isinstance(out, Quantized) else (out, None, 0)
    (m, k), n = a.shape, len(weight.values)
    if out_scales is not None:
        kind = "linear_requantize"
    elif group < k:
        kind = "linear_grouped"
    else:
        kind = f"linear_{8 * a.element_size()}"
        if n >= WIDE and a.dtype != torch.float32:
            kind += "_wide"
    tile, b = tile_for(kind, a.device), weight.values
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
        *(out_scales, m, *b.stride()),
        N=n,
        K=k,
        WIDTH=values.shape[1],
        GROUP=group,
        GELU=gelu,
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
    gelu: bool = False,
    residual: Tensor | None = None,
) -> Tensor:
    rows = len(x.values if isinstance(x, Quantized) else x)
    out = weight.values.new_empty((rows, len(weight.values)), dtype=dtype)
    _run(x, weight, bias, out, gelu, residual)
    return out


def int8_matmul(a: Tensor, b: Tensor) -> Tensor:
    out = a.new_empty((len(a), len(b)), dtype=torch.int32)
    _run(a, Weight(b.contiguous()), None, out, False)
    return out


def linear_quantize(x: Quantized, weight: Weight, bias: Tensor, smoothing: Smoothing) -> Quantized:
    out = Quantized.empty(len(x.values), padded_width(len(weight.values)), GROUP, x.values.device)
    _run(x, weight, bias, out, True, smoothing=smoothing)
    return out
