"""Persistent attention over sequences of any length, and over windows that tile a grid.

Tokens move in patches of 64: a run of a sequence, or 8 x 8 of a window. A task is one patch of queries for
each warp group, and a step is two patches of keys. Short sequences have few steps, so a block goes from one
task to the next without a pause: a task's last step also multiplies the next one's first keys.

If the last wave's tasks are few, each is spread over as many blocks as it has warp groups, and in each
block one group works. That takes 60 to 80% as long.

The queries stay in shared memory: three warp groups have no registers for them.
"""

from typing import NamedTuple

import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from freesam.kernels.cuda import launch as device
from freesam.kernels.cuda.hopper import heads, softmax
from freesam.kernels.cuda.hopper.common import (
    acc_layout,
    await_turn,
    barriers,
    by_rows,
    columns_of,
    end_turn,
    finished,
    follow_previous_kernel,
    halves,
    launch,
    retire,
    rows_of,
    tma_load,
    turns,
)
from freesam.kernels.cuda.hopper.grid_boxes import arrival, box_buffers, claim, descriptors, token_bytes
from freesam.kernels.cuda.hopper.streaming import given
from freesam.kernels.cuda.numerics import LOG2E

SIDE = 8  # of a window's patches
_STAGES = gl.constexpr(3)
_WAVE = {1: 1.8, 2: 2.4, 3: 3.0}  # a wave's relative time on an H200, by the warp groups that work


class Plan(NamedTuple):
    """Everything about a launch that the kernel is compiled for."""

    heads: int
    size: int  # of a head
    groups: int
    high: int  # a window's height and width in patches, or 0 for a sequence
    wide: int
    odd: bool  # whether the last step has only one patch
    ragged: bool  # whether the last patch is not full
    patch_bytes: int


@gluon.jit
def _split(task: gl.tensor, sizes: gl.tuple, plan: gl.tuple) -> gl.tuple:
    """A task's window, head and first patch of queries. The tasks that read the same keys run together."""
    _, whole, patches, _ = sizes
    task = gl.minimum(task, whole + gl.maximum(task - whole, 0) // plan.groups)  # a spread task's number
    shares = gl.cdiv(patches, plan.groups)
    return task // shares // plan.heads, task // shares % plan.heads, task % shares * plan.groups


@gluon.jit
def _corner(window: gl.tensor, patch: gl.tensor, W: gl.tensor, plan: gl.tuple) -> gl.tuple:
    """The row and column of a patch's first token, with the batch's grids one below the other."""
    if plan.high == 0:
        row, column = window, 64 * patch
    else:
        across = W // (8 * plan.wide)
        row = 8 * (window // across * plan.high + patch // plan.wide)
        column = 8 * (window % across * plan.wide + patch % plan.wide)
    return row, column


@gluon.jit
def _load(
    source: gl.tuple,
    into: gl.tuple,
    stage: gl.tensor,
    arrived: gl.shared_memory_descriptor,
    place: gl.tuple,
    W: gl.tensor,
    COUNT: gl.constexpr,
    plan: gl.tuple,
) -> None:
    """Start to copy COUNT patches. place: their window, their head among all of qkv's, and the first."""
    for i in gl.static_range(COUNT):
        row, column = _corner(place[0], place[2] + i, W, plan)
        for part in gl.static_range(len(into)):
            tma_load(
                source[part], [row, column, place[1], 64 * part], arrived, into[part].index(stage * COUNT + i)
            )


@gluon.jit
def _feed(source: gl.tuple, memory: gl.tuple, rings: gl.tuple, sizes: gl.tuple, plan: gl.tuple) -> None:
    """A stage holds one step's keys and the values of the step before: they are multiplied together. So the
    first stage has spare values, and the last has spare keys, with spare queries for them."""
    queries, keys, values = memory
    tasks, _, patches, W = sizes
    steps = gl.cdiv(patches, 2)
    follow_previous_kernel()
    earlier = _split(gl.program_id(0), sizes, plan)[:2]
    done = 0
    for task in range(gl.program_id(0), tasks + gl.num_programs(0), gl.num_programs(0)):
        window, head, first = _split(gl.minimum(task, tasks - 1), sizes, plan)
        stage, arrived = claim(rings[0], done, plan.groups * plan.patch_bytes)
        _load(source, queries, stage, arrived, (window, head, first), W, plan.groups, plan)
        stage, arrived = claim(rings[1], done * steps, 4 * plan.patch_bytes)
        _load(source, keys, stage, arrived, (window, plan.heads + head, 0), W, 2, plan)
        last_values = (earlier[0], 2 * plan.heads + earlier[1], 2 * steps - 2)
        _load(source, values, stage, arrived, last_values, W, 2, plan)
        for step in range(1, gl.where(task < tasks, steps, 1)):
            at, barrier = claim(rings[1], done * steps + step, 4 * plan.patch_bytes)
            _load(source, keys, at, barrier, (window, plan.heads + head, 2 * step), W, 2, plan)
            _load(source, values, at, barrier, (window, 2 * plan.heads + head, 2 * step - 2), W, 2, plan)
        earlier = (window, head)
        done += 1


@gluon.jit
def _step(
    state: gl.tuple,
    scores: gl.tuple,
    q: gl.tuple,
    memory: gl.tuple,
    rings: gl.tuple,
    count: gl.tensor,
    scale: gl.tensor,
    GROUP: gl.constexpr,
) -> gl.tuple:
    """Add the values that `scores` are for to the state, and score q on the keys in the same stage."""
    state, weights = softmax.weigh(state, scores, scale * LOG2E, (0.0, 0.0), q[0].dtype, 1)
    peak, total, faded = state
    stage = arrival(rings[1], count)
    values = ()
    for part in gl.static_range(len(q)):
        both = memory[2][part].index(stage)
        values += (both if len(scores) == 2 else both.slice(0, 64),)
    await_turn(rings[2], GROUP, count - 1)
    started = heads.start_mixing(faded, weights, values)
    started += (heads.start_scores(q, heads.at(memory[1], stage)),)
    end_turn(rings[2], GROUP)
    results = finished(started)
    mbarrier.arrive(rings[1][1].index(stage))
    return (peak, total, results[:-1]), results[-1]


@gluon.jit
def _store(
    state: gl.tuple, out: gl.tensor, task: gl.tensor, sizes: gl.tuple, GROUP: gl.constexpr, plan: gl.tuple
) -> None:
    _, total, mixed = state
    _, _, patches, W = sizes
    C: gl.constexpr = plan.heads * plan.size
    window, head, first = _split(task, sizes, plan)
    row, column = _corner(window, first + GROUP, W, plan)
    out += (row.to(gl.int64) * W + column) * C + head * plan.size
    inverse = 1 / gl.sum(total, 1)
    for part in gl.static_range(len(mixed)):
        y = (mixed[part] * heads.per_row(inverse, mixed[part])).to(out.dtype.element_ty)
        y = gl.convert_layout(y, by_rows(y.shape[1]))
        query = rows_of(64, by_rows(y.shape[1]))
        channel = 64 * part + columns_of(y.shape[1], by_rows(y.shape[1]))
        if plan.high == 0:
            token, inside = query, column + query < W
        else:
            token, inside = query // 8 * W + query % 8, first + GROUP < patches
        gl.store(out + token * C + channel, y, inside & (channel < plan.size))


@gluon.jit
def _attend(
    memory: gl.tuple,
    rings: gl.tuple,
    out: gl.tensor,
    scale: gl.tensor,
    sizes: gl.tuple,
    GROUP: gl.constexpr,
    plan: gl.tuple,
) -> None:
    tasks, whole, patches, W = sizes
    steps = gl.cdiv(patches, 2)
    follow_previous_kernel()
    mbarrier.wait(rings[0][0].index(0), 0)
    mbarrier.wait(rings[1][0].index(0), 0)
    scores = finished((heads.start_scores(heads.at(memory[0], GROUP), heads.at(memory[1], 0)),))[0]
    mbarrier.arrive(rings[1][1].index(0))
    done = 0
    # Spread tasks come after whole waves, so a block has at most one, and it is the last.
    ends_idle = (whole + gl.program_id(0) < tasks) & (gl.program_id(0) % plan.groups != GROUP)
    for task in range(gl.program_id(0), gl.where(ends_idle, whole, tasks), gl.num_programs(0)):
        first = halves(scores)[0]
        if plan.ragged:
            first = gl.where(columns_of(64, acc_layout(64)) < W, first, float("-inf"))
        state = softmax.start(first, scale * LOG2E, 0.0, plan.size)
        q = heads.at(memory[0], done % 2 * plan.groups + GROUP)
        for step in range(1, steps):
            state, scores = _step(state, halves(scores), q, memory, rings, done * steps + step, scale, GROUP)
        mbarrier.arrive(rings[0][1].index(done % 2))
        done += 1

        last = halves(scores)[: 1 if plan.odd else 2]
        if plan.ragged:
            inside = columns_of(64, acc_layout(64)) < W % 64
            last = last[:-1] + (gl.where(inside, last[-1], float("-inf")),)
        following = heads.at(memory[0], arrival(rings[0], done) * plan.groups + GROUP)
        state, scores = _step(state, last, following, memory, rings, done * steps, scale, GROUP)
        _store(state, out, task, sizes, GROUP, plan)
    if ends_idle:  # the others still count on its arrivals
        for count in range(done * steps, (done + 1) * steps):
            stage = arrival(rings[1], count + 1)
            await_turn(rings[2], GROUP, count)
            end_turn(rings[2], GROUP)
            mbarrier.arrive(rings[1][1].index(stage))


@gluon.jit(do_not_specialize=["tasks", "whole", "patches", "W"])
def hopper_tiled_attention_kernel(
    head: gl.tensor,
    tail: gl.tensor,
    out: gl.tensor,
    scale: float,
    tasks: int,
    whole: int,
    patches: int,
    W: int,
    plan: gl.tuple,
) -> None:
    """whole: the tasks for which all groups work. patches: those of one window or sequence. W: the grid's
    width, or the sequence's length."""
    source = given(head, tail)
    queries, query_boxes = box_buffers(source, 2 * plan.groups, 64)
    keys, key_boxes = box_buffers(source, _STAGES, 128)
    values, value_boxes = box_buffers(source, _STAGES, 128)
    memory, boxes = (queries, keys, values), (query_boxes, key_boxes, value_boxes)
    sizes = (tasks, whole, patches, W)
    # The `ready` and `free` barriers of the queries, those of the keys and values, and the turns.
    rings = (
        (barriers(2, 1), barriers(2, plan.groups)),
        (barriers(_STAGES, 1), barriers(_STAGES, plan.groups)),
        turns(plan.groups),
    )
    fence_async_shared()
    if plan.groups == 2:
        gl.warp_specialize(
            [
                (_attend, (memory, rings, out, scale, sizes, gl.constexpr(0), plan)),
                (_attend, (memory, rings, out, scale, sizes, gl.constexpr(1), plan)),
                (_feed, (source, boxes, rings, sizes, plan)),
            ],
            [4, 1],
            [232, 40],
        )
    else:
        gl.warp_specialize(
            [
                (_attend, (memory, rings, out, scale, sizes, gl.constexpr(0), plan)),
                (_attend, (memory, rings, out, scale, sizes, gl.constexpr(1), plan)),
                (_attend, (memory, rings, out, scale, sizes, gl.constexpr(2), plan)),
                (_feed, (source, boxes, rings, sizes, plan)),
            ],
            [4, 4, 1],
            [160, 160, 32],
        )
    retire(rings[0] + rings[1] + rings[2:])


def _schedule(patches: int, size: int, count: int, processors: int) -> tuple[int, int, int]:
    """The warp groups, the tasks, and the whole ones among those, for `count` heads of windows.

    A third warp group hides more of the softmax, but has registers only for small heads, and may leave more
    of the last wave idle. The choice does not change the result.
    """
    choices = []
    for groups in (2, 3) if size <= 64 else (2,):
        tasks = count * triton.cdiv(patches, groups)
        spread = last if (last := tasks % processors) * groups <= processors else 0
        time = triton.cdiv(tasks - spread, processors) * _WAVE[groups] + (_WAVE[1] if spread else 0)
        choices.append((time, (groups, tasks + spread * (groups - 1), tasks - spread)))
    return min(choices)[1]


def tiled_attention(qkv: Tensor, window: tuple[int, int], scale: float) -> Tensor:
    batch, height, width, _, count, size = qkv.shape
    out, tokens = qkv.new_empty((batch, height, width, count * size)), window[0] * window[1]
    if window == (height, width):
        grid, patch, sides = qkv.view(batch, tokens, 3 * count, size), (1, 64), (0, 0)
    else:
        grid, patch = qkv.view(batch * height, width, 3 * count, size), (SIDE, SIDE)
        sides = window[0] // SIDE, window[1] // SIDE
    patches, windows = triton.cdiv(tokens, 64), batch * height * width // tokens
    processors = device.gpu_of(qkv.device).processors
    groups, tasks, whole = _schedule(patches, size, windows * count, processors)
    plan = Plan(count, size, groups, *sides, patches % 2 == 1, tokens % 64 > 0, 64 * token_bytes(size))
    launch(
        hopper_tiled_attention_kernel,
        (min(tasks, processors),),
        qkv.device,
        *descriptors(grid, *patch),
        *(out, scale, tasks, whole, patches, grid.shape[1]),
        plan=Plan(*map(gl.constexpr, plan)),
    )
    return out
