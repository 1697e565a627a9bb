"""LayerNorm and quantization of rows, in one pass over them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from freesam.kernels.cuda.launch import launch, tile_for
from freesam.kernels.cuda.numerics import load_hadamard, to_int8
from freesam.kernels.operands import ROTATION, Norm, Quantized, Smoothing, padded_width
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
    """The norm's and the smoothing's affine maps, merged before they meet the rows."""
    inside = columns < K
    slope = tl.full(columns.shape, 1.0, tl.float32)
    shift = tl.zeros(columns.shape, tl.float32)
    if norm_weight is not None:
        slope = tl.load(norm_weight + columns, inside, 0.0).to(tl.float32)
        shift = tl.load(norm_bias + columns, inside, 0.0).to(tl.float32)
    if gain is not None:
        by = tl.load(gain + columns, inside, 0.0)
        slope *= by
        shift = shift * by + tl.load(offset + columns, inside, 0.0)
    return x * slope + shift


@triton.jit
def _rotate(x: tl.tensor, matrix: tl.tensor) -> tl.tensor:
    blocks = tl.reshape(x.to(tl.float16), (x.shape[0] * x.shape[1] // 64, 64))
    return tl.reshape(tl.dot(blocks, matrix), x.shape)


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
    HEAD: tl.constexpr,
    TAIL: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    # A row is held as two powers of two, since 1280 is 1024 + 256 and not 2048.
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    rows = row[:, None]
    left = tl.arange(0, HEAD)[None, :]
    right = HEAD + tl.arange(0, TAIL)[None, :]
    head = tl.load(x + rows * K + left, (rows < M) & (left < K), 0.0).to(tl.float32)
    tail = tl.load(x + rows * K + right, (rows < M) & (right < K), 0.0).to(tl.float32)
    if norm_weight is not None:
        mean = (tl.sum(head, 1) + tl.sum(tail, 1))[:, None] / K
        head = tl.where(left < K, head - mean, 0.0)
        tail = tl.where(right < K, tail - mean, 0.0)
        inverse = tl.rsqrt((tl.sum(head * head, 1) + tl.sum(tail * tail, 1)) / K + eps)[:, None]
        head *= inverse
        tail *= inverse
    head = _affine(head, left, norm_weight, norm_bias, gain, offset, K)
    tail = _affine(tail, right, norm_weight, norm_bias, gain, offset, K)
    if scales is not None:
        matrix = load_hadamard(rotation)
        head = _rotate(head, matrix)
        tail = _rotate(tail, matrix)
        peak = tl.maximum(tl.max(tl.abs(head), 1), tl.max(tl.abs(tail), 1))
        tl.store(scales + row, peak / 127, row < M)
        head = to_int8(head, peak[:, None])
        tail = to_int8(tail, peak[:, None])
    tl.store(out + rows * WIDTH + left, head, (rows < M) & (left < WIDTH))
    tl.store(out + rows * WIDTH + right, tail, (rows < M) & (right < WIDTH))


def _run(
    x: Tensor, out: Tensor, scales: Tensor | None, norm: Norm | None, smoothing: Smoothing | None
) -> None:
    width = padded_width(x.shape[1])
    head = max(ROTATION, triton.next_power_of_2(width) // 2)
    tail = max(ROTATION, triton.next_power_of_2(max(1, width - head)))
    tile = tile_for("norm", x.device)
    rows = max(1, tile.m * 1024 // max(head, 1024))
    weight, bias, eps = norm or (None, None, 0.0)
    rotation = None if scales is None else hadamard(x.device, torch.float16)
    launch(
        norm_kernel,
        (triton.cdiv(len(x), rows),),
        tile,
        *(x.contiguous(), out, scales, weight, bias, *(smoothing or (None, None)), rotation, len(x), eps),
        K=x.shape[1],
        WIDTH=out.shape[1],
        HEAD=head,
        TAIL=tail,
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
