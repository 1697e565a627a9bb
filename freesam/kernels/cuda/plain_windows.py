"""Attention in windows of any size, without positions, straight from and to unwindowed buffers."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from freesam.kernels import reference
from freesam.kernels.cuda import flash
from freesam.kernels.cuda.launch import follow_previous_kernel, launch_early, tile_for
from freesam.kernels.cuda.softmax import absorb, dot_scores, finish, load_heads, split_head, start


@triton.jit
def _queries(
    rows: tl.tensor,
    POOLED: tl.constexpr,
    PITCH: tl.constexpr,
    W: tl.constexpr,
    D: tl.constexpr,
    HEAD: tl.constexpr,
    TAIL: tl.constexpr,
) -> tl.tuple:
    head, tail = load_heads(rows, None, D, HEAD, TAIL)
    if POOLED:
        for corner in tl.static_range(1, 4):
            other = load_heads(rows + (corner // 2 * W + corner % 2) * PITCH, None, D, HEAD, TAIL)
            head = tl.maximum(head, other[0]).to(head.dtype)
            tail = tl.maximum(tail, other[1]).to(tail.dtype)
    return head, tail


@triton.jit
def window_attention_kernel(
    qkv: tl.tensor,
    value_bias: tl.tensor,
    out: tl.tensor,
    scale: float,
    H: tl.constexpr,
    W: tl.constexpr,
    HEADS: tl.constexpr,
    SH: tl.constexpr,
    SW: tl.constexpr,
    STRIDE: tl.constexpr,
    D: tl.constexpr,
    HEAD: tl.constexpr,
    TAIL: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    # The window is SH x SW, and there is a query for every STRIDE x STRIDE tokens. A token's heads run
    # together, since they share its cache lines.
    C: tl.constexpr = HEADS * D
    TILES: tl.constexpr = (SH * SW // (STRIDE * STRIDE) + BM - 1) // BM
    ACROSS: tl.constexpr = (W + SW - 1) // SW
    OVERHANGS: tl.constexpr = H % SH != 0 or W % SW != 0
    follow_previous_kernel(EARLY)
    head = tl.program_id(0) % HEADS
    first = tl.program_id(0) // HEADS % TILES * BM
    window = tl.program_id(0) // (HEADS * TILES)
    top, left = window // ACROSS * SH, window % ACROSS * SW
    extent = (tl.minimum(SH, H - top), tl.minimum(SW, W - left) if OVERHANGS else SW)
    # Queries are numbered over the part of the window that lies on the grid: padding has no queries.
    across = extent[1] // STRIDE
    count = extent[0] // STRIDE * across
    if first >= count:
        return
    query = tl.minimum(first + tl.arange(0, BM), count - 1)
    row, column = query // across, query % across
    image = tl.program_id(1).to(tl.int64) * (H * W)
    qkv += (image + top * W + left) * (3 * C) + head * D
    q = _queries(qkv + (row * W + column) * (STRIDE * 3 * C), STRIDE == 2, 3 * C, W, D, HEAD, TAIL)

    state = start(BM, HEAD, TAIL)
    for begin in range(0, SH * SW, BN):
        key = begin + tl.arange(0, BN)
        on_grid = None
        if OVERHANGS or SH * SW % BN != 0:
            on_grid = (key // SW < extent[0]) & (key % SW < extent[1])
        keys = qkv + C + (key if SW == W else key // SW * W + key % SW) * (3 * C)
        scores = dot_scores(q, load_heads(keys, on_grid, D, HEAD, TAIL), TAIL)
        if SH * SW % BN != 0:
            scores = tl.where(key[None, :] < SH * SW, scores, float("-inf"))
        values = load_heads(keys + C, on_grid, D, HEAD, TAIL)
        state = absorb(state, ((scores, tl.zeros_like(state[0]), values),), scale, TAIL)
    token = image // (STRIDE * STRIDE) + (top // STRIDE + row) * (W // STRIDE) + left // STRIDE + column
    results, inside = out + token * C + head * D, first + tl.arange(0, BM) < count
    if value_bias is not None:
        value_bias += head * D
    finish(state, results, inside, value_bias, D, TAIL)


def _at_least_16(count: int) -> int:
    return max(16, triton.next_power_of_2(count))


def window_attention(
    qkv: Tensor,
    window: tuple[int, int],
    scale: float,
    value_bias: Tensor | None,
    *,
    pooled: bool = False,
    rounded: bool = False,
) -> Tensor:
    batch, height, width, _, heads, size = qkv.shape
    (sh, sw), stride, (head, tail) = window, 2 if pooled else 1, split_head(size)
    keys, queries = sh * sw, sh * sw // stride**2
    kind = "windows_32" if qkv.dtype == torch.float32 else "windows" if keys <= 256 else "windows_global"
    tile = tile_for(kind, qkv.device)
    # At least two steps, so that k and v have buffers of their own: `kernels/fit.py` has the reason.
    rows, columns = min(tile.m, _at_least_16(queries)), min(tile.n, _at_least_16((keys + 1) // 2))
    out = qkv.new_empty((batch, height // stride, width // stride, heads * size))
    launch_early(
        window_attention_kernel,
        (triton.cdiv(height, sh) * triton.cdiv(width, sw) * triton.cdiv(queries, rows) * heads, batch),
        tile._replace(warps=min(tile.warps, rows // 16)),
        *(qkv.contiguous(), value_bias, out, scale),
        H=height,
        W=width,
        HEADS=heads,
        SH=sh,
        SW=sw,
        STRIDE=stride,
        D=size,
        HEAD=head,
        TAIL=tail,
        BM=rows,
        BN=columns,
    )
    return out


def tiled_attention(qkv: Tensor, window: tuple[int, int], scale: float, *, rounded: bool = False) -> Tensor:
    # The flash kernel is not compiled anew for each length, but reads other head sizes one value at a time.
    if (window == qkv.shape[1:3] and qkv.shape[5] % 16 == 0) or scale <= 0:
        return reference.tiled_attention(qkv, window, scale, attend=flash.attention)
    return window_attention(qkv, window, scale, None)
