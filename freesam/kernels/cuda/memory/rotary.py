"""Queries and keys in one kernel: positions and ages, the projection, the rotary encoding, and rounding."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from freesam.kernels import memory_operands
from freesam.kernels.cuda.launch import follow_previous_kernel, launch_early
from freesam.kernels.cuda.numerics import cos_and_sin, to_int8
from freesam.kernels.cuda.tiles import Tile
from freesam.kernels.memory_operands import GROUP, Bank, Tokens
from freesam.kernels.reference.memory import frequencies

_TILE = Tile(GROUP, 0, 64, 8, 2)
_FP32_TILE = Tile(32, 0, 16, 8, 1)
_POINTER_TOKENS = tl.constexpr(memory_operands.POINTER_TOKENS)


@triton.jit(do_not_specialize=["R"])
def rotary_linear_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    radians: tl.tensor,
    ends: tl.tensor,
    positions: tl.tensor,
    ages: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    T: int,
    R: int,
    SIDE: tl.constexpr,
    K: tl.constexpr,
    D: tl.constexpr,
    BM: tl.constexpr,
    BK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    follow_previous_kernel(EARLY)
    layer, tile, item = tl.program_id(0), tl.program_id(1), tl.program_id(2).to(tl.int64)
    turning, length = T, T
    if ends is not None:
        turning, length = tl.load(ends + 2 * item), tl.load(ends + 2 * item + 1)
    if tile * BM >= length:
        return
    token = (tile * BM + tl.arange(0, BM))[:, None]
    pair, used = tl.arange(0, D // 4)[None, :], token < length
    quarters = (tl.zeros((BM, D // 4), tl.float32),) * 4
    for start in range(0, K, BK):
        depth = start + tl.arange(0, BK)
        rows = tl.load(x + (item * T + token) * K + depth[None, :], used, 0.0)
        if ends is not None:
            age = (
                tl.minimum(token, turning) // (SIDE * SIDE)
                + tl.maximum(token - turning, 0) // _POINTER_TOKENS
            )
            added = tl.load(positions + token % (SIDE * SIDE) * K + depth[None, :], token < turning, 0.0)
            added += tl.load(ages + (item * R + age) * K + depth[None, :], used, 0.0)
            rows = (rows + added).to(rows.dtype)
        totals = ()
        for i in tl.static_range(4):
            columns = tl.load(weight + (layer * D + i * (D // 4) + pair) * K + depth[:, None])
            totals += (tl.dot(rows, columns, quarters[i], input_precision="ieee"),)
        quarters = totals

    turned = ()
    for axis in tl.static_range(2):
        place = tl.where(token < turning, token // SIDE % SIDE if axis else token % SIDE, 0)
        cos, sin = cos_and_sin(place * tl.load(radians + pair), x.dtype.element_ty == tl.float32)
        first = quarters[2 * axis] + tl.load(bias + layer * D + 2 * axis * (D // 4) + pair)
        second = quarters[2 * axis + 1] + tl.load(bias + layer * D + (2 * axis + 1) * (D // 4) + pair)
        turned += (first * cos - second * sin, first * sin + second * cos)
    matrix = layer * tl.num_programs(2) + item
    if scales is not None:
        largest = tl.abs(turned[0])
        for i in tl.static_range(1, 4):
            largest = tl.maximum(largest, tl.abs(turned[i]))
        peak = tl.max(tl.where(used, tl.max(largest, 1, keep_dims=True), 0.0))
        tl.store(scales + matrix * tl.num_programs(1) + tile, peak / 127)
    for i in tl.static_range(4):
        values = turned[i] if scales is None else to_int8(turned[i], peak)
        tl.store(out + (matrix * T + token) * D + i * (D // 4) + pair, values, token < T)


def rotary_linear(
    x: Tensor, weight: Tensor, bias: Tensor, side: int, bank: Bank | None = None, *, rounded: bool = False
) -> list[Tokens]:
    (batch, count, _), (layers, width, inputs) = x.shape, weight.shape
    tile = _FP32_TILE if x.dtype == torch.float32 else _TILE
    rounded, tiles = rounded and tile.m == GROUP, triton.cdiv(count, tile.m)
    out = x.new_empty((layers, batch, count, width), dtype=torch.int8 if rounded else x.dtype)
    scales = x.new_empty((layers, batch, tiles), dtype=torch.float32) if rounded else None
    launch_early(
        rotary_linear_kernel,
        (layers, tiles, batch),
        tile,
        *(x.contiguous(), weight, bias, frequencies(width // 4, x.device), *(bank or (None,) * 3)),
        *(out, scales, count, 0 if bank is None else bank.ages.shape[1]),
        SIDE=side,
        K=inputs,
        D=width,
        BM=tile.m,
        BK=tile.k,
    )
    return [Tokens(out[layer], None if scales is None else scales[layer]) for layer in range(layers)]
