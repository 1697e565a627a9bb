"""Attention in 14 x 14 windows: a block of one warp group holds a window's keys for one head.

The 196 keys are padded to 128 + 64 + 16, and all are scored at once, so the softmax needs no running sums.
The bias is part of the matmul: each query's 14 + 14 terms multiply a key's one-hot row and column.
"""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared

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

WINDOW = (14, 14)


@gluon.constexpr_function
def _keys_in(piece: int) -> int:
    return (128, 64, 16)[piece]


@gluon.constexpr_function
def _keys_before(piece: int) -> int:
    return (0, 128, 192)[piece]


@gluon.jit
def _copy_keys(
    into: gl.tuple,
    source: gl.tensor,
    extent: gl.tuple,
    FIRST: gl.constexpr,
    W: gl.constexpr,
    PITCH: gl.constexpr,
) -> None:
    for part in gl.static_range(len(into)):
        key = FIRST + rows_of(into[part].shape[0], by_rows(into[part].shape[1]))
        row = key * 4682 >> 16  # key // 14
        column = key - 14 * row
        channel = 64 * part + columns_of(into[part].shape[1], by_rows(into[part].shape[1]))
        on_grid = (row < extent[0]) & (column < extent[1])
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
) -> None:
    for part in gl.static_range(len(into)):
        row, column = _place(first + rows_of(64, by_rows(into[part].shape[1])), extent)
        channel = 64 * part + columns_of(into[part].shape[1], by_rows(into[part].shape[1]))
        async_load(into[part], source + (row * W + column) * PITCH + channel)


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
    HEADS: gl.constexpr,
    D: gl.constexpr,
) -> None:
    C: gl.constexpr = HEADS * D
    dtype: gl.constexpr = qkv.dtype.element_ty
    follow_previous_kernel()
    head = gl.program_id(0)
    top = gl.load(corners + 2 * gl.program_id(1))
    left = gl.load(corners + 2 * gl.program_id(1) + 1)
    width = gl.minimum(14, W - left)
    extent = (gl.minimum(14, H - top), width, gl.cdiv(65536, width))
    corner = gl.program_id(2).to(gl.int64) * (H * W) + top * W + left
    qkv += corner * (3 * C) + head * D
    out += corner * C + head * D

    queries = heads.allocate(dtype, 64, D)
    _copy_queries(queries, qkv, 0, extent, W, 3 * C)
    distances = heads.allocate(dtype, 64, D)
    heads.copy_rows(distances, tables, D)
    keys = ()
    values = ()
    for piece in gl.static_range(3):
        k = heads.allocate(dtype, _keys_in(piece), D)
        _copy_keys(k, qkv + C, extent, _keys_before(piece), W, 3 * C)
        places = gl.allocate_shared_memory(dtype, [_keys_in(piece), 32], swizzled(32))
        heads.copy_rows((places,), one_hot + 32 * _keys_before(piece), 32)
        keys += (k + (places,),)
    async_copy.commit_group()
    for piece in gl.static_range(3):
        values += (heads.allocate(dtype, _keys_in(piece), D),)
        _copy_keys(values[piece], qkv + 2 * C, extent, _keys_before(piece), W, 3 * C)
    async_copy.commit_group()
    channel = gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0]))
    biases = gl.allocate_shared_memory(
        gl.float32, [128], PLAIN, gl.load(value_bias + head * D + channel, channel < D)
    )
    async_copy.wait_group(1)

    for first in range(0, extent[0] * width, 64):
        fence_async_shared()
        q = heads.to_registers(queries)
        by_row, by_column = halves(finished((heads.start_scores(q, distances),))[0])
        _copy_queries(queries, qkv, first + 64, extent, W, 3 * C)
        async_copy.commit_group()
        row, column = _place(first + rows_of(64, acc_layout(16)), extent)
        both = gl.join(_terms(by_row, row, 1 / scale, dtype), _terms(by_column, column, 1 / scale, dtype))
        q += (gl.convert_layout(gl.reshape(gl.permute(both, (0, 2, 1)), (64, 32)), left_operand(64), True),)
        scores = ()
        for piece in gl.static_range(3):
            scores += (heads.start_scores(q, keys[piece]),)
        scores = finished(scores)
        scores = (
            scores[0],
            scores[1],
            gl.where(columns_of(16, acc_layout(16)) < 4, scores[2], float("-inf")),
        )

        rows: gl.constexpr = gl.SliceLayout(1, acc_layout(64))
        peak = gl.max(scores[1], 1)
        for piece in gl.static_range(0, 3, 2):
            peak = gl.maximum(peak, gl.convert_layout(gl.max(scores[piece], 1), rows, True))
        peak *= scale * LOG2E
        total = gl.zeros_like(peak)
        weights = ()
        for piece in gl.static_range(3):
            powers = gl.exp2(scores[piece] * (scale * LOG2E) - heads.per_row(peak, scores[piece]))
            total += gl.convert_layout(gl.sum(powers, 1), rows, True)
            weights += (powers.to(dtype),)
        async_copy.wait_group(0)
        fence_async_shared()
        mixed = heads.zeros(D)
        for piece in gl.static_range(3):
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
            gl.store(out + (row * W + column) * C + columns, y, query < extent[0] * width)


@functools.cache
def _corners(height: int, width: int, device: torch.device) -> Tensor:
    """Where the windows begin, the slow whole windows first."""
    corners = [(top, left) for top in range(0, height, 14) for left in range(0, width, 14)]
    corners.sort(key=lambda at: -min(14, height - at[0]) * min(14, width - at[1]))
    with torch.inference_mode(False):
        return torch.tensor(corners, dtype=torch.int32, device=device)


def window_attention(qkv: Tensor, positions: Positions, scale: float, value_bias: Tensor) -> Tensor:
    batch, height, width, _, count, size = qkv.shape
    if "hopper" not in positions.packed:
        tables = [F.pad(table.flip(0), (0, 0, 0, 5)) for table in (positions.height, positions.width)]
        positions.packed["hopper"] = torch.cat(tables)
    one_hot, corners = one_hot_places(14, qkv.dtype, qkv.device), _corners(height, width, qkv.device)
    out = qkv.new_empty((batch, height, width, count * size))
    launch(
        hopper_window_attention_kernel,
        (count, len(corners), batch),
        qkv.device,
        *(qkv, positions.packed["hopper"], one_hot, corners, value_bias, out, scale),
        H=height,
        W=width,
        HEADS=count,
        D=size,
    )
    return out
