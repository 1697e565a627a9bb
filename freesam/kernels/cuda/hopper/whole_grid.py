"""Attention over a whole grid: two warp groups, each with 64 queries, share a ring of keys.

With positions the grid is 64 x 64, and a step is two rows of keys: the column terms are the same for every
step, and the row terms are two numbers per query.

A head that does not fill its parts needs zeros only in q. The keys' spare channels then count for nothing,
and the values' are not stored.
"""

import torch
import torch.nn.functional as F
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared, mbarrier

from freesam.kernels.cuda.hopper import heads, softmax
from freesam.kernels.cuda.hopper.common import (
    PLAIN,
    acc_layout,
    barriers,
    boxes,
    buffers,
    by_rows,
    columns_of,
    finished,
    follow_previous_kernel,
    halves,
    launch,
    reinterpret,
    retire,
    rows_of,
    tma_load,
)
from freesam.kernels.cuda.numerics import LOG2E
from freesam.kernels.operands import Positions

GRID = (64, 64)
_STAGES = gl.constexpr(3)
STEP = 128  # keys


@gluon.jit
def _feed(source: gl.tuple, ring: gl.tuple, STEPS: gl.constexpr, C: gl.constexpr, D: gl.constexpr) -> None:
    """Stage s holds the keys of step s and the values of step s - 1: they are multiplied together."""
    keys, values, ready, free = ring
    follow_previous_kernel()
    for step in range(STEPS + 1):
        stage = step % _STAGES
        mbarrier.wait(free.index(stage), step // _STAGES & 1 ^ 1)
        arrived = ready.index(stage)
        mbarrier.expect(arrived, 2 * 128 * (64 + (len(keys) - 1) * heads.width_of(1, D)) * 2)
        key_row = 128 * (gl.program_id(2) * STEPS + gl.minimum(step, STEPS - 1))
        value_row = 128 * (gl.program_id(2) * STEPS + gl.maximum(step - 1, 0))
        for part in gl.static_range(len(keys)):
            channel = C + gl.program_id(1) * D + 64 * part
            tma_load(source[part], [key_row, channel], arrived, keys[part].index(stage))
            tma_load(source[part], [value_row, channel + C], arrived, values[part].index(stage))


@gluon.jit
def _position_terms(
    qkv: gl.tensor, tables: gl.tensor, row: gl.tensor, C: gl.constexpr, D: gl.constexpr
) -> gl.tuple:
    """The queries, their column terms in registers, and their row terms in shared memory, by key row."""
    queries = heads.allocate(qkv.dtype.element_ty, 64, D)
    heights = heads.allocate(qkv.dtype.element_ty, 64, D)
    widths = heads.allocate(qkv.dtype.element_ty, 128, D)
    heads.copy_rows(queries, qkv, 3 * C)
    heads.copy_rows(heights, tables + (63 - row) * D, D)
    heads.copy_rows(widths, tables + 128 * D, D)
    async_copy.commit_group()
    async_copy.wait_group(0)
    fence_async_shared()
    q = heads.to_registers(queries)
    by_row, by_distance = finished((heads.start_scores(q, heights), heads.start_scores(q, widths)))
    for part in gl.static_range(len(q)):
        heights[part]._keep_alive()
        widths[part]._keep_alive()

    near, far = halves(by_distance)
    query = rows_of(64, acc_layout(64))
    index = columns_of(64, acc_layout(64))
    folded = gl.where(index >= 63 - query, near, far) * LOG2E
    # Flat, so that Triton gathers through shared memory and not with 16 shuffles per value.
    wanted = gl.reshape(query * 64 + ((index + 63 - query) & 63), (4096,))
    by_column = gl.reshape(gl.gather(gl.reshape(folded, (4096,)), wanted, 0), (64, 64))
    flat = gl.allocate_shared_memory(
        gl.float32, [4096], PLAIN, gl.reshape(gl.permute(by_row * LOG2E, (1, 0)), (4096,))
    )
    return (
        q,
        gl.convert_layout(by_column, acc_layout(64), True),
        reinterpret(flat, gl.float32, [64, 64], PLAIN),
    )


@gluon.jit
def _queries(qkv: gl.tensor, C: gl.constexpr, D: gl.constexpr) -> gl.tuple:
    queries = heads.allocate(qkv.dtype.element_ty, 64, D)
    heads.copy_rows(queries, qkv, 3 * C, D)
    async_copy.commit_group()
    async_copy.wait_group(0)
    return heads.to_registers(queries)


@gluon.jit
def _attend(
    ring: gl.tuple,
    pointers: gl.tuple,
    tables: gl.tensor,
    scale: gl.tensor,
    GROUP: gl.constexpr,
    STEPS: gl.constexpr,
    C: gl.constexpr,
    D: gl.constexpr,
) -> None:
    keys, values, ready, free = ring
    qkv, value_bias, out = pointers
    dtype: gl.constexpr = qkv.dtype.element_ty
    rows: gl.constexpr = gl.SliceLayout(1, acc_layout(64))
    row = 2 * gl.program_id(0) + GROUP
    token = gl.program_id(2).to(gl.int64) * (128 * STEPS) + 64 * row
    channel = gl.program_id(1) * D
    follow_previous_kernel()
    if tables is None:
        q = _queries(qkv + token * (3 * C) + channel, C, D)
    else:
        q, by_column, by_row = _position_terms(qkv + token * (3 * C) + channel, tables, row, C, D)

    mbarrier.wait(ready.index(0), 0)
    scores = finished((heads.start_scores(q, heads.at(keys, 0)),))[0]
    mbarrier.arrive(free.index(0))
    factor = scale * LOG2E
    if tables is None:
        peak, total, mixed = softmax.start(halves(scores)[0], factor, 0.0, D)
    else:
        first = halves(scores)[0] * factor + by_column
        peak, total, mixed = softmax.start(first, 1.0, by_row.index(0).load(rows), D)
    for step in range(1, STEPS + 1):
        state = (peak, total, mixed)
        upper, lower = halves(scores)
        if tables is None:
            state, weights = softmax.weigh(state, (upper, lower), factor, (0.0, 0.0), dtype, 2)
        else:
            terms = (by_row.index(2 * step - 2).load(rows), by_row.index(2 * step - 1).load(rows))
            blocks = (upper * factor + by_column, lower * factor + by_column)
            state, weights = softmax.weigh(state, blocks, 1.0, terms, dtype, 2)
        peak, total, faded = state

        stage = step % _STAGES
        mbarrier.wait(ready.index(stage), step // _STAGES & 1)
        started = heads.start_mixing(faded, weights, heads.at(values, stage))
        started += (heads.start_scores(q, heads.at(keys, stage)),)
        done = finished(started)
        mixed, scores = done[:-1], done[-1]
        mbarrier.arrive(free.index(stage))

    inverse = 1 / gl.sum(total, 1)
    for part in gl.static_range(len(mixed)):
        columns = 64 * part + gl.arange(0, mixed[part].shape[1], gl.SliceLayout(0, mixed[part].type.layout))
        y = heads.output(mixed[part], inverse, gl.load(value_bias + channel + columns, columns < D), dtype)
        stored = 64 * part + columns_of(y.shape[1], by_rows(y.shape[1]))
        gl.store(out + token * C + channel + rows_of(64, by_rows(y.shape[1])) * C + stored, y, stored < D)


@gluon.jit
def hopper_global_attention_kernel(
    head: gl.tensor,
    tail: gl.tensor,
    pointers: gl.tuple,
    tables: gl.tensor,
    scale: float,
    STEPS: gl.constexpr,
    C: gl.constexpr,
    D: gl.constexpr,
) -> None:
    source = (head, tail)
    keys = ()
    values = ()
    for part in gl.static_range(heads.parts_of(D)):
        keys += (buffers(source[part], _STAGES),)
        values += (buffers(source[part], _STAGES),)
    ring = (keys, values, barriers(_STAGES, 1), barriers(_STAGES, 2))
    fence_async_shared()
    gl.warp_specialize(
        [
            (_attend, (ring, pointers, tables, scale, gl.constexpr(0), STEPS, C, D)),
            (_attend, (ring, pointers, tables, scale, gl.constexpr(1), STEPS, C, D)),
            (_feed, (source, ring, STEPS, C, D)),
        ],
        [4, 1],
        [232, 40],
    )
    retire(ring[2:])


def global_attention(qkv: Tensor, positions: Positions | None, scale: float, value_bias: Tensor) -> Tensor:
    batch, height, width, _, count, size = qkv.shape
    if positions is not None and "hopper" not in positions.packed:
        tables = [F.pad(table.flip(0), (0, 0, 0, 1)) for table in (positions.height, positions.width)]
        positions.packed["hopper"] = torch.cat(tables)
    out = qkv.new_empty((batch, height, width, count * size))
    matrix, steps = qkv.flatten(3).flatten(0, 2), height * width // STEP
    launch(
        hopper_global_attention_kernel,
        (steps, count, batch),
        qkv.device,
        *(boxes(matrix, STEP, 64), boxes(matrix, STEP, heads.width_of(1, size)) if size > 64 else None),
        *((qkv, value_bias, out), None if positions is None else positions.packed["hopper"], scale),
        STEPS=steps,
        C=count * size,
        D=size,
    )
    return out
