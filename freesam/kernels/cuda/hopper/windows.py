"""Attention in 14 x 14 or 16 x 16 windows: a block of one warp group holds a window's keys for one head.

All the keys are scored at once, so the softmax needs no running sums; 196 are padded to 128 + 64 + 16.
Positions are part of the matmul: each query's 14 + 14 terms multiply a key's one-hot row and column.
"""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared

from freesam.kernels.cuda import launch as cuda
from freesam.kernels.cuda.flash import one_hot_places
from freesam.kernels.cuda.hopper import heads
from freesam.kernels.cuda.hopper.common import (
    PLAIN,
    acc_layout,
    async_load,
    by_rows,
    columns_of,
    finished,
    follow_previous_kernel,
    halves,
    launch,
    left_operand,
    rows_of,
    swizzled,
)
from freesam.kernels.cuda.numerics import LOG2E
from freesam.kernels.operands import Positions

WINDOW = (14, 14)  # with positions
PLAIN_WINDOWS = (WINDOW, (16, 16))


@gluon.constexpr_function
def _pieces(side: int) -> int:
    return 3 if side == 14 else 2


@gluon.constexpr_function
def _keys_in(piece: int, side: int) -> int:
    return (128, 64, 16)[piece] if side == 14 else 128


@gluon.constexpr_function
def _keys_before(piece: int) -> int:
    return (0, 128, 192)[piece]


@gluon.jit
def _copy_keys(
    into: gl.tuple,
    source: gl.tensor,
    extent: gl.tuple,
    FIRST: gl.constexpr,
    SIDE: gl.constexpr,
    W: gl.constexpr,
    PITCH: gl.constexpr,
    D: gl.constexpr,
) -> None:
    for part in gl.static_range(len(into)):
        key = FIRST + rows_of(into[part].shape[0], by_rows(into[part].shape[1]))
        row = key * ((65536 + SIDE - 1) // SIDE) >> 16  # key // SIDE
        column = key - SIDE * row
        channel = 64 * part + columns_of(into[part].shape[1], by_rows(into[part].shape[1]))
        on_grid = (row < extent[0]) & (column < extent[1])
        if 64 * part + into[part].shape[1] > D:
            on_grid &= channel < D
        async_load(into[part], source + (row * W + column) * PITCH + channel, on_grid)


@gluon.jit
def _place(query: gl.tensor, extent: gl.tuple) -> gl.tuple:
    """Row and column in the window. Queries are numbered over the part of it that lies on the grid."""
    query = gl.minimum(query, extent[0] * extent[1] - 1)
    row = query * extent[2] >> 16
    return row, query - row * extent[1]


@gluon.jit
def _copy_queries(
    into: gl.tuple,
    source: gl.tensor,
    first: gl.tensor,
    extent: gl.tuple,
    W: gl.constexpr,
    PITCH: gl.constexpr,
    D: gl.constexpr,
) -> None:
    for part in gl.static_range(len(into)):
        row, column = _place(first + rows_of(64, by_rows(into[part].shape[1])), extent)
        channel = 64 * part + columns_of(into[part].shape[1], by_rows(into[part].shape[1]))
        inside = None
        if 64 * part + into[part].shape[1] > D:
            inside = channel < D
        async_load(into[part], source + (row * W + column) * PITCH + channel, inside)


@gluon.jit
def _terms(by_distance: gl.tensor, at: gl.tensor, inverse_scale: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """Pick, from a query's terms for the 27 distances, the 14 that begin at 13 - at, in key order."""
    near, far = halves(by_distance)
    start = 13 - at
    index = columns_of(16, acc_layout(16))
    folded = gl.where(index >= start, near, far)
    terms = gl.gather(folded, (index + start) & 15, 1) * inverse_scale
    return gl.convert_layout(gl.where(index < 14, terms, 0.0).to(dtype), left_operand(64), True)


@gluon.jit
def hopper_window_attention_kernel(
    qkv: gl.tensor,
    tables: gl.tensor,
    one_hot: gl.tensor,
    corners: gl.tensor,
    value_bias: gl.tensor,
    out: gl.tensor,
    scale: float,
    H: gl.constexpr,
    W: gl.constexpr,
    SIDE: gl.constexpr,
    HEADS: gl.constexpr,
    D: gl.constexpr,
    SPLIT: gl.constexpr,
) -> None:
    """SPLIT blocks share out a window's queries for one head."""
    C: gl.constexpr = HEADS * D
    dtype: gl.constexpr = qkv.dtype.element_ty
    follow_previous_kernel()
    head = gl.program_id(0) // SPLIT
    begin = gl.program_id(0) % SPLIT * 64
    top = gl.load(corners + 2 * gl.program_id(1))
    left = gl.load(corners + 2 * gl.program_id(1) + 1)
    width = gl.minimum(SIDE, W - left)
    extent = (gl.minimum(SIDE, H - top), width, gl.cdiv(65536, width))
    corner = gl.program_id(2).to(gl.int64) * (H * W) + top * W + left
    qkv += corner * (3 * C) + head * D
    out += corner * C + head * D

    queries = heads.allocate(dtype, 64, D)
    _copy_queries(queries, qkv, begin, extent, W, 3 * C, D)
    if tables is not None:
        distances = heads.allocate(dtype, 64, D)
        heads.copy_rows(distances, tables, D)
    keys = ()
    values = ()
    for piece in gl.static_range(_pieces(SIDE)):
        k = heads.allocate(dtype, _keys_in(piece, SIDE), D)
        _copy_keys(k, qkv + C, extent, _keys_before(piece), SIDE, W, 3 * C, D)
        if tables is not None:
            k += (gl.allocate_shared_memory(dtype, [_keys_in(piece, SIDE), 32], swizzled(32)),)
            heads.copy_rows(k[-1:], one_hot + 32 * _keys_before(piece), 32)
        keys += (k,)
    async_copy.commit_group()
    for piece in gl.static_range(len(keys)):
        values += (heads.allocate(dtype, _keys_in(piece, SIDE), D),)
        _copy_keys(values[piece], qkv + 2 * C, extent, _keys_before(piece), SIDE, W, 3 * C, D)
    async_copy.commit_group()
    channel = gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0]))
    biases = gl.allocate_shared_memory(
        gl.float32, [128], PLAIN, gl.load(value_bias + head * D + channel, channel < D)
    )
    async_copy.wait_group(1)

    for first in range(begin, extent[0] * width, 64 * SPLIT):
        fence_async_shared()
        q = heads.to_registers(queries)
        if tables is not None:
            by_row, by_column = halves(finished((heads.start_scores(q, distances),))[0])
        _copy_queries(queries, qkv, first + 64 * SPLIT, extent, W, 3 * C, D)
        async_copy.commit_group()
        if tables is not None:
            row, column = _place(first + rows_of(64, acc_layout(16)), extent)
            both = gl.join(_terms(by_row, row, 1 / scale, dtype), _terms(by_column, column, 1 / scale, dtype))
            both = gl.reshape(gl.permute(both, (0, 2, 1)), (64, 32))
            q += (gl.convert_layout(both, left_operand(64), True),)
        scores = ()
        for piece in gl.static_range(len(keys)):
            scores += (heads.start_scores(q, keys[piece]),)
        scores = finished(scores)
        if SIDE == 14:
            scores = scores[:2] + (gl.where(columns_of(16, acc_layout(16)) < 4, scores[2], float("-inf")),)

        rows: gl.constexpr = gl.SliceLayout(1, acc_layout(64))
        peak = gl.convert_layout(gl.max(scores[0], 1), rows, True)
        for piece in gl.static_range(1, len(keys)):
            peak = gl.maximum(peak, gl.convert_layout(gl.max(scores[piece], 1), rows, True))
        peak *= scale * LOG2E
        total = gl.zeros_like(peak)
        weights = ()
        for piece in gl.static_range(len(keys)):
            powers = gl.exp2(scores[piece] * (scale * LOG2E) - heads.per_row(peak, scores[piece]))
            total += gl.convert_layout(gl.sum(powers, 1), rows, True)
            weights += (powers.to(dtype),)
        async_copy.wait_group(0)
        fence_async_shared()
        mixed = heads.zeros(D)
        for piece in gl.static_range(len(keys)):
            mixed = heads.start_mixing(mixed, weights[piece], values[piece], piece > 0)
        mixed = finished(mixed)

        for part in gl.static_range(heads.parts_of(D)):
            bias = biases.slice(64 * part, mixed[part].shape[1]).load(
                gl.SliceLayout(0, mixed[part].type.layout)
            )
            y = heads.output(mixed[part], 1 / total, bias, dtype)
            query = first + rows_of(64, by_rows(y.shape[1]))
            row, column = _place(query, extent)
            columns = 64 * part + columns_of(y.shape[1], by_rows(y.shape[1]))
            gl.store(out + (row * W + column) * C + columns, y, (query < extent[0] * width) & (columns < D))


@functools.cache
def _corners(height: int, width: int, side: int, device: torch.device) -> Tensor:
    """Where the windows begin, the slow whole windows first."""
    corners = [(top, left) for top in range(0, height, side) for left in range(0, width, side)]
    corners.sort(key=lambda at: -min(side, height - at[0]) * min(side, width - at[1]))
    with torch.inference_mode(False):
        return torch.tensor(corners, dtype=torch.int32, device=device)


def _split(blocks: int, processors: int) -> int:
    """One warp group alone leaves an SM's tensor cores idle during its softmax."""
    return 2 if blocks <= 2 * processors else 1


def window_attention(
    qkv: Tensor, positions: Positions | None, scale: float, value_bias: Tensor, side: int = 14
) -> Tensor:
    batch, height, width, _, count, size = qkv.shape
    terms: tuple[Tensor | None, ...] = (None, None)
    if positions is not None:
        if "hopper" not in positions.packed:
            tables = [F.pad(table.flip(0), (0, 0, 0, 5)) for table in (positions.height, positions.width)]
            positions.packed["hopper"] = torch.cat(tables)
        terms = positions.packed["hopper"], one_hot_places(14, qkv.dtype, qkv.device)
    corners, out = (
        _corners(height, width, side, qkv.device),
        qkv.new_empty((batch, height, width, count * size)),
    )
    split = _split(count * len(corners) * batch, cuda.gpu_of(qkv.device).processors)
    launch(
        hopper_window_attention_kernel,
        (count * split, len(corners), batch),
        qkv.device,
        *(qkv, *terms, corners, value_bias, out, scale),
        H=height,
        W=width,
        SIDE=side,
        HEADS=count,
        D=size,
        SPLIT=split,
    )
    return out
