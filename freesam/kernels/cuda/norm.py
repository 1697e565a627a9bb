"""LayerNorm or RMSNorm, and quantization of rows, in one pass over them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from freesam.kernels.cuda.launch import launch, tile_for
from freesam.kernels.cuda.numerics import load_hadamard, narrowed, to_int8
from freesam.kernels.operands import Norm, Quantized, Smoothing, padded_width
from freesam.kernels.reference.quantize import hadamard


@triton.jit
def _affine(
    x: tl.tensor,
    columns: tl.tensor,
    norm_weight: tl.tensor,
    norm_bias: tl.tensor,
    gain: tl.tensor,
    offset: tl.tensor,
    K: tl.constexpr,
) -> tl.tensor:
    """The norm's and the smoothing's affine maps, merged before they are applied to the rows."""
    inside = columns < K
    slope = tl.full(columns.shape, 1.0, tl.float32)
    shift = tl.zeros(columns.shape, tl.float32)
    if norm_weight is not None:
        slope = tl.load(norm_weight + columns, inside, 0.0).to(tl.float32)
    if norm_bias is not None:
        shift = tl.load(norm_bias + columns, inside, 0.0).to(tl.float32)
    if gain is not None:
        by = tl.load(gain + columns, inside, 0.0)
        slope *= by
        shift = shift * by + tl.load(offset + columns, inside, 0.0)
    return x * slope + shift


@triton.jit
def _load_pieces(rows: tl.tensor, K: tl.constexpr, PIECE: tl.constexpr, EVICTION: tl.constexpr) -> tl.tuple:
    """Rows as pieces of PIECE channels, a power of two: 1280 is five times 256, and not 2048."""
    pieces = ()
    for first in tl.static_range(0, K, PIECE):
        columns = first + tl.arange(0, PIECE)[None, :]
        pieces += (tl.load(rows[:, None] + columns, columns < K, 0.0, eviction_policy=EVICTION),)
    return pieces


@triton.jit
def _moments(
    pieces: tl.tuple, eps: float, CENTRED: tl.constexpr, K: tl.constexpr, PIECE: tl.constexpr
) -> tl.tuple:
    """Each row's mean, or zero unless CENTRED, and the inverse of its deviation from that."""
    total = tl.zeros(pieces[0].shape, tl.float32)
    mean = 0.0
    if CENTRED:
        for i in tl.static_range(len(pieces)):
            total += pieces[i].to(tl.float32)
        mean = tl.sum(total, 1)[:, None] / K
    total = tl.zeros_like(total)
    for i in tl.static_range(len(pieces)):
        centred = pieces[i].to(tl.float32) - mean
        if (i + 1) * PIECE > K:
            centred = tl.where(i * PIECE + tl.arange(0, PIECE)[None, :] < K, centred, 0.0)
        total += centred * centred
    return mean, tl.rsqrt(tl.sum(total, 1) / K + eps)[:, None]


@triton.jit
def _store_int8(
    rotated: tl.tuple, out: tl.tensor, scales: tl.tensor, rows: tl.tensor, M: int, WIDTH: tl.constexpr
) -> None:
    """Round and store pieces that are shaped [rows x blocks, 64], as the rotation leaves them."""
    ROWS: tl.constexpr = rows.shape[0]
    BLOCKS: tl.constexpr = rotated[0].shape[0] // ROWS
    largest = tl.abs(rotated[0])
    for i in tl.static_range(1, len(rotated)):
        largest = tl.maximum(largest, tl.abs(rotated[i]))
    peak = tl.max(tl.reshape(tl.max(largest, 1).to(tl.float32), (ROWS, BLOCKS)), 1)
    tl.store(scales + rows, peak / 127, rows < M)
    peak = tl.reshape(tl.broadcast_to(peak[:, None], (ROWS, BLOCKS)), (ROWS * BLOCKS,))[:, None]
    for i in tl.static_range(len(rotated)):
        columns = i * BLOCKS * 64 + tl.arange(0, BLOCKS * 64)[None, :]
        values = tl.reshape(to_int8(rotated[i].to(tl.float32), peak), (ROWS, BLOCKS * 64))
        tl.store(out + rows[:, None] * WIDTH + columns, values, (rows < M)[:, None] & (columns < WIDTH))


@triton.jit
def norm_kernel(
    x: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    norm_weight: tl.tensor,
    norm_bias: tl.tensor,
    gain: tl.tensor,
    offset: tl.tensor,
    rotation: tl.tensor,
    M: int,
    eps: float,
    K: tl.constexpr,
    WIDTH: tl.constexpr,
    PIECE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    x += tl.minimum(rows, M - 1) * K
    pieces = _load_pieces(x, K, PIECE, "")
    if norm_weight is not None:
        mean, inverse = _moments(pieces, eps, norm_bias is not None, K, PIECE)
        if scales is not None:
            # Read again, or the compiler keeps the rows in fp32 and runs out of registers.
            pieces = _load_pieces(x, K, PIECE, "evict_first")
    if scales is not None:
        matrix = load_hadamard(rotation)
    rotated = ()
    for i in tl.static_range(len(pieces)):
        columns = i * PIECE + tl.arange(0, PIECE)[None, :]
        y = pieces[i].to(tl.float32)
        if norm_weight is not None:
            y = (y - mean) * inverse
        y = _affine(y, columns, norm_weight, norm_bias, gain, offset, K)
        if scales is None:
            tl.store(out + rows[:, None] * WIDTH + columns, y, (rows < M)[:, None] & (columns < WIDTH))
        else:  # fp16 halves a row's registers, and errs by at most a sixteenth of a quantization step
            blocks = tl.reshape(narrowed(y), (ROWS * PIECE // 64, 64))
            rotated += (tl.dot(blocks, matrix).to(tl.float16),)
    if scales is not None:
        _store_int8(rotated, out, scales, rows, M, WIDTH)


def _run(
    x: Tensor, out: Tensor, scales: Tensor | None, norm: Norm | None, smoothing: Smoothing | None
) -> None:
    # A tile is `m` rows of 256 channels. Wide rows take wider pieces, so that there are eight at most.
    tile = tile_for("norm" if scales is None else "quantize", x.device)
    piece = max(256, triton.next_power_of_2(x.shape[1]) // 8)
    rows = max(1, tile.m * 256 // piece)
    weight, bias, eps = norm or (None, None, 0.0)
    rotation = None if scales is None else hadamard(x.device, torch.float16)
    launch(
        norm_kernel,
        (triton.cdiv(len(x), rows),),
        tile,
        *(x.contiguous(), out, scales, weight, bias, *(smoothing or (None, None)), rotation, len(x), eps),
        K=x.shape[1],
        WIDTH=out.shape[1],
        PIECE=piece,
        ROWS=rows,
    )


def layer_norm(x: Tensor, norm: Norm) -> Tensor:
    out = x.new_empty(x.shape)
    _run(x, out, None, norm, None)
    return out


def quantize(x: Tensor, smoothing: Smoothing, norm: Norm | None = None) -> Quantized:
    width = padded_width(x.shape[1])
    out = Quantized.empty(len(x), width, width, x.device)
    _run(x, out.values, out.scales, norm, smoothing)
    return out
