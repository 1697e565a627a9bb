"""The persistent matmul: one producer warp fills a ring buffer, and eight consumer warps drain it.

A tile's columns are two powers of two side by side, `head` and `tail`. With 160 = 128 + 32 of them, 4096 x
1280 outputs make 256 tiles, two nearly full waves of 132 SMs, where 128 or 256 would waste a fifth.
For a gated activation, the head holds the gates and the tail the values that they multiply.

Usually two warp groups share each tile, a slab of 64 rows each. If the ring holds exactly one tile's steps,
the weights can be stationary: a block works down one column of tiles and loads only their rows. A tile is
then one slab, and the groups take turns, so that one multiplies during the other's epilogue.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
)

from freesam.kernels.cuda.hopper.common import (
    PLAIN,
    acc_layout,
    await_turn,
    barriers,
    buffers,
    end_turn,
    finished,
    follow_previous_kernel,
    retire,
    share_of,
    synchronize,
    tma_load,
    tma_store,
    turns,
)
from freesam.kernels.cuda.hopper.epilogue import activated_six_times, dequantized, fetch_vector, requantize
from freesam.kernels.cuda.hopper.query_key import adjusted, fetch_angles
from freesam.kernels.cuda.hopper.rotation import load_matrix


@gluon.jit
def _share(M: gl.tensor, plan: gl.tuple) -> gl.tuple:
    """The range of this block's tiles."""
    tiles = gl.cdiv(M, plan.rows) * plan.across
    if plan.stationary:
        start, end = share_of(tiles)
        share = (start, end, 1)
    else:
        share = (gl.program_id(0), tiles, gl.num_programs(0))
    return share


@gluon.jit
def _corner(tile: gl.tensor, M: gl.tensor, plan: gl.tuple) -> gl.tuple:
    """A tile's first row and column."""
    if plan.stationary:
        down, across = tile % gl.cdiv(M, plan.rows), tile // gl.cdiv(M, plan.rows)
    else:
        down, across = tile // plan.across, tile % plan.across
    return down * plan.rows, across * plan.width


@gluon.jit
def _feed(a: gl.tensor, b: gl.tuple, ring: gl.tuple, M: gl.tensor, plan: gl.tuple) -> None:
    a_ring, b_ring, ready, free, _ = ring
    start, end, stride = _share(M, plan)
    follow_previous_kernel()
    step = 0
    for tile in range(start, end, stride):
        row, column = _corner(tile, M, plan)
        for depth in range(0, plan.K, plan.depth):
            stage = step % plan.stages
            mbarrier.wait(free.index(stage), step // plan.stages & 1 ^ 1)
            arrived = ready.index(stage)
            if not plan.stationary or (tile == start) | (row == 0):
                mbarrier.expect(arrived, (plan.rows + plan.columns) * plan.step_bytes)
                for part in gl.static_range(plan.parts):
                    corner = [column + part * (plan.N if plan.gated else plan.head), depth]
                    tma_load(b[part], corner, arrived, b_ring[part].index(stage))
            else:
                mbarrier.expect(arrived, plan.rows * plan.step_bytes)
            for slab in gl.static_range(plan.slabs):
                into = a_ring.index(stage * plan.slabs + slab)
                tma_load(a, [row + plan.height * slab, depth], arrived, into)
            step += 1


@gluon.jit
def _multiply(
    totals: gl.tuple,
    ring: gl.tuple,
    stage: gl.tensor,
    adding: gl.tensor,
    START: gl.constexpr,
    END: gl.constexpr,
    GROUP: gl.constexpr,
    plan: gl.tuple,
) -> gl.tuple:
    """Start the matmul of a stage's operands, over what it has of depths START to END."""
    a = _within(ring[0].index(stage * plan.slabs + GROUP % plan.slabs), START, END)
    started = ()
    for part in gl.static_range(plan.parts):
        b = _within(ring[1][part].index(stage), START, END).permute((1, 0))
        started += (warpgroup_mma(a, b, totals[part], use_acc=adding, is_async=True),)
    return started


@gluon.jit
def _within(
    operand: gl.shared_memory_descriptor, START: gl.constexpr, END: gl.constexpr
) -> gl.shared_memory_descriptor:
    if START > 0:
        part = operand.slice(START, operand.shape[1] - START, 1)
    elif operand.shape[1] > END:
        part = operand.slice(0, END, 1)
    else:
        part = operand
    return part


@gluon.jit
def _zeros(dtype: gl.constexpr, plan: gl.tuple) -> gl.tuple:
    zeros = (gl.zeros((plan.height, plan.head), dtype, acc_layout(plan.head, plan.bits, gl.num_warps())),)
    if plan.parts == 2:
        zeros += (
            gl.zeros((plan.height, plan.tail), dtype, acc_layout(plan.tail, plan.bits, gl.num_warps())),
        )
    return zeros


@gluon.jit
def _sum_all(ring: gl.tuple, first: gl.tensor, GROUP: gl.constexpr, plan: gl.tuple) -> gl.tuple:
    """The tensor cores queue few instructions, and idle if the next come late. So the loop divides nothing,
    and frees the previous stage in the middle of a step."""
    _, _, ready, free, order = ring
    MIDDLE: gl.constexpr = plan.depth // 2 if plan.step_bytes >= 128 else plan.depth
    totals = _zeros(gl.int32 if plan.bits == 8 else gl.float32, plan)
    stage, phase, before = first % plan.stages, first // plan.stages & 1, 0
    if plan.stationary:  # out of turn, a group would take the other's phase of `ready` for its own
        await_turn(order, GROUP, first // (plan.steps * plan.groups))
    # Counting from `first` instead has Triton 3.6 drop the tile counter as unused, and the kernel hangs.
    for count in range(plan.steps):
        mbarrier.wait(ready.index(stage), phase)
        totals = finished(_multiply(totals, ring, stage, True, 0, MIDDLE, GROUP, plan), plan.parts)
        mbarrier.arrive(free.index(before), pred=count > 0)
        if plan.depth > MIDDLE:
            totals = _multiply(totals, ring, stage, True, MIDDLE, plan.depth, GROUP, plan)
        wraps = stage == plan.stages - 1
        before, stage, phase = stage, gl.where(wraps, 0, stage + 1), phase ^ wraps.to(gl.int32)
    if plan.stationary:
        end_turn(order, GROUP)
    totals = finished(totals)
    mbarrier.arrive(free.index(before))
    return totals


@gluon.jit
def _sum_run(
    ring: gl.tuple, step: gl.tensor, START: gl.constexpr, GROUP: gl.constexpr, plan: gl.tuple
) -> gl.tuple:
    """The exact sums of the run that begins at depth START, counted from `step`. It may begin or end in the
    middle of a step, which the run that ends it frees."""
    _, _, ready, free, order = ring
    END: gl.constexpr = START + plan.run
    FIRST: gl.constexpr = START // plan.depth
    LAST: gl.constexpr = (END - 1) // plan.depth
    exact = _zeros(gl.int32, plan)
    await_turn(order, GROUP, (step * plan.depth + START) // plan.run)
    for i in gl.static_range(FIRST, LAST + 1):
        stage = (step + i) % plan.stages
        mbarrier.wait(ready.index(stage), (step + i) // plan.stages & 1)
        exact = _multiply(
            exact, ring, stage, i > FIRST, START - i * plan.depth, END - i * plan.depth, GROUP, plan
        )
        if i == LAST:
            end_turn(order, GROUP)
        if i > FIRST:
            exact = finished(exact, plan.parts)
            mbarrier.arrive(free.index((step + i - 1) % plan.stages))
    exact = finished(exact, 0)
    if END % plan.depth == 0:
        mbarrier.arrive(free.index((step + LAST) % plan.stages))
    return exact


@gluon.jit
def _sum_scaled_runs(
    ring: gl.tuple, first: gl.tensor, scales: gl.tensor, M: gl.tensor, GROUP: gl.constexpr, plan: gl.tuple
) -> gl.tuple:
    """Each run has its own scales. While one warp group accumulates a run, the other multiplies."""
    totals = _zeros(gl.float32, plan)
    for depth in range(0, plan.K, plan.run):
        step = first + depth // plan.depth
        scale = gl.load(scales)
        scales += M
        # A branch, because unrolled runs would both keep their sums in registers, and spill.
        if plan.run % plan.depth != 0 and depth % plan.depth != 0:
            exact = _sum_run(ring, step, plan.depth // 2, GROUP, plan)
        else:
            exact = _sum_run(ring, step, 0, GROUP, plan)
        added = ()
        for part in gl.static_range(plan.parts):
            by = gl.convert_layout(scale, gl.SliceLayout(1, exact[part].type.layout), True)[:, None]
            added += (totals[part] + exact[part].to(gl.float32) * by,)
        totals = added
    return totals


@gluon.jit
def _drain(ring: gl.tuple, operands: gl.tuple, M: gl.tensor, GROUP: gl.constexpr, plan: gl.tuple) -> None:
    out, residual, a_scales, vectors, requantized, head_norm, turning = operands
    OUTPUTS: gl.constexpr = 1 if plan.gated else plan.parts
    follow_previous_kernel()
    if plan.requantizes:
        matrix = load_matrix(requantized[2])
    else:
        staged = ()
        for part in gl.static_range(OUTPUTS):
            staged += (gl.allocate_shared_memory(out[part].dtype, out[part].block_shape, out[part].layout),)
    if residual[0] is not None:
        fetching = barriers(1, 1)
        fetched = fetching.index(0)
        fence_async_shared()
    done = 0
    start, end, stride = _share(M, plan)
    TURNS: gl.constexpr = plan.groups // plan.slabs
    for tile in range(start + GROUP % TURNS * stride, end, TURNS * stride):
        row, column = _corner(tile, M, plan)
        row += plan.height * (GROUP % plan.slabs)
        first = (done * TURNS + GROUP % TURNS) * plan.steps
        if residual[0] is not None:
            tma.store_wait(0)
            mbarrier.expect(fetched, plan.height * plan.columns * 2)
            for part in gl.static_range(OUTPUTS):
                corner = [row, column + part * plan.head]
                tma_load(residual[part], corner, fetched, staged[part])
        held = ()
        for i in gl.static_range(len(vectors)):
            held += (fetch_vector(vectors[i], column, plan.N, plan.span, plan.gated and i < 2),)
        angles = None
        if len(turning) > 0:
            angles = fetch_angles(turning[0], turning[1], row)
        row_scales = None
        if a_scales is not None:
            index = gl.arange(0, plan.height, gl.SliceLayout(1, acc_layout(plan.head, 8, gl.num_warps())))
            row_scales = a_scales + gl.minimum(row + index, M - 1)
        row_scale = None
        if plan.run < plan.K:
            totals = _sum_scaled_runs(ring, first, row_scales, M, GROUP, plan)
        else:
            if a_scales is not None:
                row_scale = gl.load(row_scales)
            totals = _sum_all(ring, first, GROUP, plan)

        if plan.requantizes:
            held = (
                held[0] * (1 / 6),
                held[1] * (1 / 6),
                ((18 if plan.gated else 3) * held[2]).to(gl.float16),
                held[3].to(gl.float16),
            )
        shared = ()
        for i in gl.static_range(len(held)):
            shared += (gl.allocate_shared_memory(held[i].dtype, [plan.span], PLAIN, held[i]),)
        if plan.requantizes:
            values = requantized[0] + row.to(gl.int64) * plan.pitch + column
            scales = requantized[1] + tile % plan.across * M + row
            requantize(totals, row_scale, shared, matrix, values, scales, M - row, column, plan)
        else:
            if residual[0] is not None:
                mbarrier.wait(fetched, done & 1)
            else:
                tma.store_wait(0)
            for part in gl.static_range(OUTPUTS):
                y = dequantized(totals[part], row_scale, shared, part * plan.head)
                if plan.activation != "":
                    y = 3 * activated_six_times(y * (1 / 6), plan.activation)
                if plan.gated:
                    y *= dequantized(totals[1], row_scale, shared, plan.head)
                if len(head_norm) + len(turning) > 0:
                    y = adjusted(y, column + part * plan.head, head_norm, angles, plan)
                if residual[0] is not None:
                    y += staged[part].load(y.type.layout).to(gl.float32)
                staged[part].store(y.to(out[part].dtype))
            fence_async_shared()
            synchronize()
            for part in gl.static_range(OUTPUTS):
                tma_store(out[part], [row, column + part * plan.head], staged[part])
        done += 1
    if residual[0] is not None:
        retire((fetching,))
    if not plan.requantizes:
        tma.store_wait(0)
        for part in gl.static_range(OUTPUTS):
            staged[part]._keep_alive()


@gluon.jit
def hopper_linear_kernel(
    a: gl.tensor,
    b_head: gl.tensor,
    b_tail: gl.tensor,
    out_head: gl.tensor,
    out_tail: gl.tensor,
    residual_head: gl.tensor,
    residual_tail: gl.tensor,
    a_scales: gl.tensor,
    vectors: gl.tuple,
    requantized: gl.tuple,
    head_norm: gl.tuple,
    turning: gl.tuple,
    M: int,
    plan: gl.tuple,
) -> None:
    b_ring = (buffers(b_head, plan.stages),)
    if plan.parts == 2:
        b_ring += (buffers(b_tail, plan.stages),)
    a_ring = buffers(a, plan.stages * plan.slabs)
    ring = (a_ring, b_ring, barriers(plan.stages, 1), barriers(plan.stages, plan.slabs), turns())
    fence_async_shared()
    out, residual = (out_head, out_tail), (residual_head, residual_tail)
    operands = (out, residual, a_scales, vectors, requantized, head_norm, turning)
    # An assignment would turn the constants among these arguments into run-time values.
    if plan.groups == 1:
        gl.warp_specialize(
            [
                (_drain, (ring, operands, M, gl.constexpr(0), plan)),
                (_feed, (a, (b_head, b_tail), ring, M, plan)),
            ],
            [1],
            [40],
        )
    else:
        gl.warp_specialize(
            [
                (_drain, (ring, operands, M, gl.constexpr(0), plan)),
                (_drain, (ring, operands, M, gl.constexpr(1), plan)),
                (_feed, (a, (b_head, b_tail), ring, M, plan)),
            ],
            [4, 1],
            [232, 40],
        )
    retire(ring[2:])
