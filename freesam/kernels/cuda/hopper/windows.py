"""Persistent attention in 14 x 14 or 16 x 16 windows. The next window's keys arrive during this one's work.

A task is one head, and a patch of 8 x 8 queries for each of two warp groups. So a window is two tasks, or one
if the grid's edge cuts it to 8 tokens or fewer. A 14 x 14 window's patches overlap, and store the same values
where they do.

All the keys are scored at once, so the softmax needs no running sums. They come in rows of 16, of which a
14 x 14 window gives the last two no weight, though it takes over their NaN. Positions are part of the matmul:
each query's 14 + 14 terms multiply a key's one-hot row and column.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from freesam.kernels.cuda import launch as device
from freesam.kernels.cuda.hopper import heads
from freesam.kernels.cuda.hopper.common import (
    acc_layout,
    await_copies,
    await_turn,
    barriers,
    by_rows,
    columns_of,
    end_turn,
    finished,
    follow_previous_kernel,
    halves,
    launch,
    narrowed_now,
    retire,
    rows_of,
    side_by_side,
    swizzled,
    synchronize,
    tma_load,
    tma_store,
    turns,
)
from freesam.kernels.cuda.hopper.grid_boxes import arrival, box_buffers, claim, descriptors, token_bytes
from freesam.kernels.cuda.hopper.streaming import given, release
from freesam.kernels.cuda.numerics import LOG2E
from freesam.kernels.operands import Positions

WINDOW = (14, 14)  # with positions
PLAIN_WINDOWS = (WINDOW, (16, 16))


class Plan(NamedTuple):
    """Everything about a launch that the kernel is compiled for."""

    heads: int
    size: int  # of a head
    side: int  # of a window
    across: int  # windows in a row of them
    wide: int  # those of them that are more than a patch wide
    tall: int  # rows of windows that are more than a patch tall
    tasks: int  # of one head in one image
    pieces: int  # of the keys, each a power of two
    stages: int
    token_bytes: int


@gluon.constexpr_function
def _keys_in(piece: int, side: int) -> int:
    return (128, 64, 32)[piece] if side == 14 else 128


@gluon.constexpr_function
def _keys_before(piece: int) -> int:
    return (0, 128, 192)[piece]


@gluon.jit
def _locate(task: gl.tensor, plan: gl.tuple) -> gl.tuple:
    """A task's image, its window's top and left, and its head. Then whether it is the window's second."""
    pair, index = task // plan.tasks, task % plan.tasks
    row = gl.minimum(index // (plan.across + plan.wide), plan.tall)
    index -= row * (plan.across + plan.wide)
    doubled = (row < plan.tall).to(gl.int32)
    window = (pair // plan.heads, row * plan.side, (index >> doubled) * plan.side, pair % plan.heads)
    return window, index & doubled


@gluon.jit
def _patch(left: gl.tensor, second: gl.tensor, GROUP: gl.constexpr, plan: gl.tuple) -> gl.tuple:
    """A warp group's first row and column in the window that begins at this column."""
    is_wide = left < plan.wide * plan.side
    return gl.where(is_wide, second, GROUP) * (plan.side - 8), gl.where(is_wide, GROUP * (plan.side - 8), 0)


@gluon.jit
def _load_window(
    source: gl.tuple,
    into: gl.tuple,
    ring: gl.tuple,
    count: gl.tensor,
    window: gl.tuple,
    THIRD: gl.constexpr,
    plan: gl.tuple,
) -> None:
    """THIRD: of qkv's heads, 1 for the keys and 2 for the values."""
    image, top, left, head = window
    stage, arrived = claim(ring, count, 16 * plan.side * plan.token_bytes)
    for piece in gl.static_range(plan.pieces):
        for box in gl.static_range(_keys_in(piece, plan.side) // 32):
            row = top + _keys_before(piece) // 16 + 2 * box
            at = stage * (_keys_in(piece, plan.side) // 32) + box
            for part in gl.static_range(len(source)):
                corner = [image, row, left, THIRD * plan.heads + head, 64 * part]
                tma_load(source[part], corner, arrived, into[piece][part].index(at))


@gluon.jit
def _feed(sources: gl.tuple, boxes: gl.tuple, rings: gl.tuple, share: gl.tuple, plan: gl.tuple) -> None:
    patches, rows = sources
    queries, keys, values = boxes
    query_ring, key_ring, value_ring, _ = rings
    start, end = share
    follow_previous_kernel()
    count = -1
    for task in range(start, end):
        window, second = _locate(task, plan)
        image, top, left, head = window
        is_new = (second == 0) | (task == start)
        if is_new:
            count += 1
            _load_window(rows, keys, key_ring, count, window, 1, plan)
        for group in gl.static_range(2):
            arrived = claim(query_ring, 2 * (task - start) + group, 64 * plan.token_bytes)[1]
            y, x = _patch(left, second, group, plan)
            for part in gl.static_range(len(patches)):
                corner = [image, top + y, left + x, head, 64 * part]
                tma_load(patches[part], corner, arrived, queries[part].index(group))
        if is_new:
            _load_window(rows, values, value_ring, count, window, 2, plan)


@gluon.jit
def _one_hot(dtype: gl.constexpr, FIRST: gl.constexpr, KEYS: gl.constexpr) -> gl.shared_memory_descriptor:
    key, place = FIRST + rows_of(KEYS, by_rows(32)), columns_of(32, by_rows(32))
    ones = gl.where(place == gl.where(place < 16, key // 16, 16 + key % 16), 1.0, 0.0)
    return gl.allocate_shared_memory(dtype, [KEYS, 32], swizzled(32), ones.to(dtype))


@gluon.jit
def _terms(by_distance: gl.tensor, at: gl.tensor) -> gl.tensor:
    """Pick, from a query's terms for the 27 distances, those that begin at 13 - at, in key order."""
    near, far = halves(by_distance)
    start, index = 13 - at, columns_of(16, acc_layout(16))
    return gl.gather(gl.where(index >= start, near, far), (index + start) & 15, 1)


@gluon.jit
def _by_column(scores: gl.tuple, LARGEST: gl.constexpr) -> gl.tensor:
    """The maxima or the sums for each of the keys' 16 columns. No value leaves its thread."""
    total = None
    for piece in gl.static_range(len(scores)):
        grid = gl.reshape(scores[piece], (64, scores[piece].shape[1] // 16, 16))
        own = gl.convert_layout(gl.max(grid, 1) if LARGEST else gl.sum(grid, 1), acc_layout(16), True)
        total = own if piece == 0 else gl.maximum(total, own) if LARGEST else total + own
    return total


@gluon.jit
def _inside(like: gl.tensor, plan: gl.tuple) -> gl.tensor:
    """Which columns of an accumulator stand for the window's own keys."""
    return (columns_of(like.shape[1], acc_layout(like.shape[1])) & 15) < plan.side


@gluon.jit
def _softmax(scores: gl.tuple, factor: gl.tensor, dtype: gl.constexpr, plan: gl.tuple) -> gl.tuple:
    """The weights, and the inverse of their sum."""
    peaks = _by_column(scores, True)
    peak = gl.max(gl.where(_inside(peaks, plan), peaks, float("-inf")), 1) * factor
    powers, weights = (), ()
    for piece in gl.static_range(len(scores)):
        shift = gl.where(_inside(scores[piece], plan), -heads.per_row(peak, scores[piece]), float("-inf"))
        powers += (gl.exp2(scores[piece] * factor + shift),)
        weights += (narrowed_now(powers[piece], dtype),)
    return weights, 1 / gl.sum(_by_column(powers, False), 1)


@gluon.jit
def _start_biased(
    q: gl.tuple, keys: gl.tuple, positions: gl.tuple, patch: gl.tuple, scale: gl.tensor
) -> gl.tuple:
    """Begin each piece's scores, with the position terms of the queries in this patch."""
    distances, one_hot = positions
    by_distance, scores = heads.start_scores(q, distances), ()
    for piece in gl.static_range(len(keys)):
        scores += (heads.start_scores(q, keys[piece]),)
    by_row, by_column = halves(finished((by_distance,), len(keys) * len(q))[0])
    query = rows_of(64, acc_layout(16))
    terms = side_by_side(_terms(by_row, patch[0] + query // 8), _terms(by_column, patch[1] + query % 8))
    terms, biased = (terms * (1 / scale)).to(q[0].dtype), ()
    for piece in gl.static_range(len(keys)):
        biased += (heads.start_scores((terms,), (one_hot[piece],), scores[piece]),)
    return biased


@gluon.jit
def _store(
    mixed: gl.tuple, inverse: gl.tensor, bias: gl.tensor, out: gl.tuple, corner: gl.tuple, plan: gl.tuple
) -> None:
    """mixed: matmuls that are still running. out: the descriptors, and their `box_buffers`."""
    target, staged, boxes = out
    image, row, column, head = corner
    biases = ()
    for part in gl.static_range(len(mixed)):
        channel = 64 * part + columns_of(staged[part].shape[2], acc_layout(staged[part].shape[2]))
        biases += (gl.load(bias + head * plan.size + channel, channel < plan.size),)
    tma.store_wait(0)
    synchronize()
    mixed = finished(mixed)
    for part in gl.static_range(len(mixed)):
        y = mixed[part] * heads.per_row(inverse, mixed[part]) + biases[part]
        staged[part].index(0).store(y.to(staged[part].dtype))
    fence_async_shared()
    synchronize()
    for part in gl.static_range(len(mixed)):
        tma_store(target[part], [image, row, column, head, 64 * part], boxes[part].index(0))


@gluon.jit
def _attend(
    memory: gl.tuple,
    rings: gl.tuple,
    operands: gl.tuple,
    share: gl.tuple,
    GROUP: gl.constexpr,
    plan: gl.tuple,
) -> None:
    queries, keys, values, one_hot = memory
    out, tables, value_bias, scale = operands
    query_ring, key_ring, value_ring, order = rings
    start, end = share
    staged, boxes = box_buffers(out, 1, 64)
    follow_previous_kernel()
    if tables is not None:
        distances = heads.allocate(out[0].dtype, 64, plan.size)
        heads.copy_rows(distances, tables, plan.size)
        await_copies()
    count = -1  # of windows
    for task in range(start, end):
        window, second = _locate(task, plan)
        image, top, left, head = window
        y, x = _patch(left, second, GROUP, plan)
        if (second == 0) | (task == start):
            if count >= 0:
                release(key_ring, count)
                release(value_ring, count)
            count += 1
        arrival(query_ring, 2 * (task - start) + GROUP)
        q = heads.to_registers(heads.at(queries, GROUP))
        fence_async_shared()  # or the next queries can arrive before these have been read
        synchronize()
        release(query_ring, GROUP)

        stage, pieces = arrival(key_ring, count), ()
        for piece in gl.static_range(plan.pieces):
            pieces += (heads.at(keys[piece], stage),)
        await_turn(order, GROUP, task - start)
        if tables is None:
            scores = ()
            for piece in gl.static_range(plan.pieces):
                scores += (heads.start_scores(q, pieces[piece]),)
        else:
            scores = _start_biased(q, pieces, (distances, one_hot), (y, x), scale)
        end_turn(order, GROUP)
        weights, inverse = _softmax(finished(scores), scale * LOG2E, out[0].dtype, plan)

        arrival(value_ring, count)
        mixed = heads.zeros(plan.size)
        for piece in gl.static_range(plan.pieces):
            mixed = heads.start_mixing(mixed, weights[piece], heads.at(values[piece], stage), piece > 0)
        _store(mixed, inverse, value_bias, (out, staged, boxes), (image, top + y, left + x, head), plan)
    tma.store_wait(0)
    for part in gl.static_range(len(out)):
        staged[part]._keep_alive()


@gluon.jit
def _pieces(rows: gl.tuple, plan: gl.tuple) -> gl.tuple:
    """`box_buffers` for each piece of a window."""
    matrices, boxes = (), ()
    for piece in gl.static_range(plan.pieces):
        own_matrices, own_boxes = box_buffers(rows, plan.stages, _keys_in(piece, plan.side))
        matrices += (own_matrices,)
        boxes += (own_boxes,)
    return matrices, boxes


@gluon.jit(do_not_specialize=["tasks", "each"])
def hopper_window_attention_kernel(
    patch_head: gl.tensor,
    patch_tail: gl.tensor,
    rows_head: gl.tensor,
    rows_tail: gl.tensor,
    out_head: gl.tensor,
    out_tail: gl.tensor,
    tables: gl.tensor,
    value_bias: gl.tensor,
    scale: float,
    tasks: int,
    each: int,
    plan: gl.tuple,
) -> None:
    """each: a block's tasks, which are consecutive. `share_of`'s uneven shares are 4% slower for ViT-B."""
    patches, rows, out = given(patch_head, patch_tail), given(rows_head, rows_tail), given(out_head, out_tail)
    queries, query_boxes = box_buffers(patches, 2, 64)
    keys, key_boxes = _pieces(rows, plan)
    values, value_boxes = _pieces(rows, plan)
    one_hot = ()
    if tables is not None:
        for piece in gl.static_range(plan.pieces):
            one_hot += (_one_hot(patch_head.dtype, _keys_before(piece), _keys_in(piece, plan.side)),)
    # Those of the queries, with a stage for each warp group, of the keys and of the values. Then the turns.
    rings = (
        (barriers(2, 1), barriers(2, 1)),
        (barriers(plan.stages, 1), barriers(plan.stages, 2)),
        (barriers(plan.stages, 1), barriers(plan.stages, 2)),
        turns(),
    )
    fence_async_shared()
    memory, boxes = (queries, keys, values, one_hot), (query_boxes, key_boxes, value_boxes)
    share = (gl.program_id(0) * each, gl.minimum((gl.program_id(0) + 1) * each, tasks))
    gl.warp_specialize(
        [
            (_attend, (memory, rings, (out, tables, value_bias, scale), share, gl.constexpr(0), plan)),
            (_attend, (memory, rings, (out, tables, value_bias, scale), share, gl.constexpr(1), plan)),
            (_feed, ((patches, rows), boxes, rings, share, plan)),
        ],
        [4, 1],
        [232, 40],
    )
    retire(rings[0] + rings[1] + rings[2] + rings[3:])


def _plan(qkv: Tensor, side: int, shared_memory: int) -> Plan:
    _, height, width, _, count, size = qkv.shape
    down, across = triton.cdiv(height, side), triton.cdiv(width, side)
    tall, wide = triton.cdiv(height - 8, side), triton.cdiv(width - 8, side)
    # Keys and values, and each warp group's queries and result. With positions, heads are small enough.
    stages = 2 if (2 * 2 * 16 * side + 4 * 64) * token_bytes(size) < shared_memory else 1
    tasks, pieces = down * across + tall * wide, 3 if side == 14 else 2
    return Plan(count, size, side, across, wide, tall, tasks, pieces, stages, token_bytes(size))


def window_attention(
    qkv: Tensor, positions: Positions | None, scale: float, value_bias: Tensor, side: int = 14
) -> Tensor:
    if positions is not None and "hopper" not in positions.packed:
        tables = [F.pad(table.flip(0), (0, 0, 0, 5)) for table in (positions.height, positions.width)]
        positions.packed["hopper"] = torch.cat(tables)
    gpu, grid = device.gpu_of(qkv.device), qkv.flatten(3, 4)
    plan, out = _plan(qkv, side, gpu.shared_memory), qkv.new_empty((*qkv.shape[:3], *qkv.shape[4:]))
    tasks = len(qkv) * plan.heads * plan.tasks
    each = triton.cdiv(tasks, gpu.processors)
    launch(
        hopper_window_attention_kernel,
        (triton.cdiv(tasks, each),),
        qkv.device,
        *(*descriptors(grid, 1, 8, 8), *descriptors(grid, 1, 2, 16), *descriptors(out, 1, 8, 8)),
        *(None if positions is None else positions.packed["hopper"], value_bias, scale, tasks, each),
        plan=Plan(*map(gl.constexpr, plan)),
    )
    return out.flatten(3)
