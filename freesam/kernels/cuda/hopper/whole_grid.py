"""Attention over a whole grid: two or three warp groups, each with 64 queries, share a ring of keys.

With positions the grid is 64 x 64, and a step is two rows of keys. The column terms are the same for every
step, and its scores are added to them. The row terms are two numbers per query.

A head that does not fill its parts needs zeros only in q. The keys' spare channels then count for nothing,
and the values' are not stored.
"""

import torch
import torch.nn.functional as F
import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from freesam.kernels.cuda.hopper import heads, softmax
from freesam.kernels.cuda.hopper.common import (
    acc_layout,
    await_copies,
    barriers,
    boxes,
    buffers,
    by_rows,
    columns_of,
    finished,
    follow_previous_kernel,
    halves,
    launch,
    retire,
    rows_of,
    tma_load,
)
from freesam.kernels.cuda.hopper.grid_terms import column_terms, position_terms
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
def _attend(
    ring: gl.tuple,
    pointers: gl.tuple,
    tables: gl.tensor,
    scale: gl.tensor,
    GROUP: gl.constexpr,
    GROUPS: gl.constexpr,
    STEPS: gl.constexpr,
    C: gl.constexpr,
    D: gl.constexpr,
) -> None:
    """Three warp groups have no registers for q or the column terms, and read them at each step."""
    keys, values, ready, free = ring
    qkv, value_bias, out = pointers
    dtype: gl.constexpr = qkv.dtype.element_ty
    rows: gl.constexpr = gl.SliceLayout(1, acc_layout(64))
    row = gl.minimum(GROUPS * gl.program_id(0) + GROUP, 2 * STEPS - 1)  # spare groups repeat the last
    token = gl.program_id(2).to(gl.int64) * (128 * STEPS) + 64 * row
    channel = gl.program_id(1) * D
    follow_previous_kernel()
    q = heads.allocate(dtype, 64, D)
    heads.copy_rows(q, qkv + token * (3 * C) + channel, 3 * C, D)
    by_column = None
    if tables is None:
        await_copies()
    else:
        by_row, stored = position_terms(q, tables, row, scale, D)
        by_column = column_terms(stored)
    if GROUPS == 2:
        q = heads.to_registers(q)

    mbarrier.wait(ready.index(0), 0)
    scores = finished((heads.start_scores(q, heads.at(keys, 0), by_column),))[0]
    mbarrier.arrive(free.index(0))
    factor, first = scale * LOG2E, 0.0 if tables is None else by_row.index(0).load(rows)
    peak, total, mixed = softmax.start(halves(scores)[0], factor, first, D)
    for step in range(1, STEPS + 1):
        terms = (0.0, 0.0)
        if tables is not None:
            terms = (by_row.index(2 * step - 2).load(rows), by_row.index(2 * step - 1).load(rows))
        state, weights = softmax.weigh(
            (peak, total, mixed), halves(scores), factor, terms, dtype, 2 if GROUPS == 2 else 1
        )
        peak, total, faded = state

        stage = step % _STAGES
        mbarrier.wait(ready.index(stage), step // _STAGES & 1)
        added = by_column if GROUPS == 2 else column_terms(stored)  # any sooner, Triton 3.8 spills
        started = heads.start_mixing(faded, weights, heads.at(values, stage))
        started += (heads.start_scores(q, heads.at(keys, stage), added),)
        done = finished(started)
        mixed, scores = done[:-1], done[-1]
        mbarrier.arrive(free.index(stage))

    inverse = 1 / gl.sum(total, 1)
    for part in gl.static_range(len(mixed)):
        columns = 64 * part + gl.arange(0, mixed[part].shape[1], gl.SliceLayout(0, mixed[part].type.layout))
        y = heads.output(mixed[part], inverse, gl.load(value_bias + channel + columns, columns < D), dtype)
        written = 64 * part + columns_of(y.shape[1], by_rows(y.shape[1]))
        gl.store(out + token * C + channel + rows_of(64, by_rows(y.shape[1])) * C + written, y, written < D)


@gluon.jit
def hopper_global_attention_kernel(
    head: gl.tensor,
    tail: gl.tensor,
    pointers: gl.tuple,
    tables: gl.tensor,
    scale: float,
    GROUPS: gl.constexpr,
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
    ring = (keys, values, barriers(_STAGES, 1), barriers(_STAGES, GROUPS))
    fence_async_shared()
    if GROUPS == 2:
        gl.warp_specialize(
            [
                (_attend, (ring, pointers, tables, scale, gl.constexpr(0), GROUPS, STEPS, C, D)),
                (_attend, (ring, pointers, tables, scale, gl.constexpr(1), GROUPS, STEPS, C, D)),
                (_feed, (source, ring, STEPS, C, D)),
            ],
            [4, 1],
            [232, 40],
        )
    else:
        gl.warp_specialize(
            [
                (_attend, (ring, pointers, tables, scale, gl.constexpr(0), GROUPS, STEPS, C, D)),
                (_attend, (ring, pointers, tables, scale, gl.constexpr(1), GROUPS, STEPS, C, D)),
                (_attend, (ring, pointers, tables, scale, gl.constexpr(2), GROUPS, STEPS, C, D)),
                (_feed, (source, ring, STEPS, C, D)),
            ],
            [4, 4, 1],
            [160, 160, 32],
        )
    retire(ring[2:])


def _groups_for(count: int, size: int) -> int:
    """With positions, for `count` heads. A wave of three warp groups takes 1.35 times as long as one of two.
    It is chosen for one image on 132 SMs whatever the call, because it changes the rounding."""
    two, three = (triton.cdiv(count * triton.cdiv(GRID[0], groups), 132) for groups in (2, 3))
    return 3 if size <= 64 and 1.35 * three < two else 2


def global_attention(qkv: Tensor, positions: Positions | None, scale: float, value_bias: Tensor) -> Tensor:
    batch, height, width, _, count, size = qkv.shape
    if positions is not None and "hopper" not in positions.packed:
        tables = [F.pad(table.flip(0), (0, 0, 0, 1)) for table in (positions.height, positions.width)]
        positions.packed["hopper"] = torch.cat(tables)
    out = qkv.new_empty((batch, height, width, count * size))
    matrix, steps = qkv.flatten(3).flatten(0, 2), height * width // STEP
    groups = 2 if positions is None else _groups_for(count, size)
    launch(
        hopper_global_attention_kernel,
        (triton.cdiv(2 * steps, groups), count, batch),
        qkv.device,
        *(boxes(matrix, STEP, 64), boxes(matrix, STEP, heads.width_of(1, size)) if size > 64 else None),
        *((qkv, value_bias, out), None if positions is None else positions.packed["hopper"], scale),
        GROUPS=groups,
        STEPS=steps,
        C=count * size,
        D=size,
    )
    return out
