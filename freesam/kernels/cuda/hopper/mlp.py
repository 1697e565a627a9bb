"""A whole MLP on narrow rows, 64 hidden channels per step. They pass from the first matmul's registers into
the second. While one warp group is on the tensor cores, the other is in its GELU."""

import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma

from freesam.kernels.backend import Shape
from freesam.kernels.cuda import launch as device
from freesam.kernels.cuda import narrow as portable
from freesam.kernels.cuda.hopper.common import (
    acc_layout,
    aligned,
    await_turn,
    boxes,
    columns_of,
    end_turn,
    finished,
    follow_previous_kernel,
    launch,
    left_operand,
    narrowed_now,
    retire,
    rows_of,
    swizzled,
    synchronize,
    turns,
)
from freesam.kernels.cuda.hopper.epilogue import activated_six_times
from freesam.kernels.cuda.hopper.shapes import is_supported
from freesam.kernels.cuda.hopper.streaming import (
    ROWS,
    fill,
    given,
    load_part,
    normalised,
    release,
    ring_of,
    take,
)
from freesam.kernels.cuda.softmax import split_head
from freesam.kernels.operands import Norm, Weight


@gluon.jit
def _feed(first: gl.tuple, second: gl.tuple, rings: gl.tuple, M: gl.tensor, sizes: gl.tuple) -> None:
    HEAD: gl.constexpr = sizes[2]
    follow_previous_kernel()
    count = 0
    for _ in range(gl.program_id(0), gl.cdiv(M, 128), gl.num_programs(0)):
        for hidden in range(0, sizes[0], 64):
            fill(rings[0], count, first, ((hidden, 0), (hidden, HEAD)), 128 * (sizes[2] + sizes[3]))
            fill(rings[1], count, second, ((0, hidden), (HEAD, hidden)), 128 * (sizes[2] + sizes[3]))
            count += 1


@gluon.jit
def _start_first(x: gl.tuple, weights: gl.tuple) -> gl.tensor:
    total = gl.zeros((64, 64), gl.float32, acc_layout(64))
    for i in gl.static_range(len(x)):
        total = warpgroup_mma(x[i], weights[i], total, use_acc=i > 0, is_async=True)
    return total


@gluon.jit
def _start_second(totals: gl.tuple, hidden: gl.tensor, weights: gl.tuple) -> gl.tuple:
    started = ()
    for i in gl.static_range(len(totals)):
        left = gl.convert_layout(hidden, left_operand(totals[i].shape[1]), True)
        started += (warpgroup_mma(left, weights[i], totals[i], is_async=True),)
    return started


@gluon.jit
def _activated(total: gl.tensor, bias: gl.tensor, dtype: gl.constexpr, RELU: gl.constexpr) -> gl.tensor:
    """The ReLU, or a third of the GELU."""
    y = gl.maximum(total + bias, 0.0) if RELU else activated_six_times((total + bias) * (1 / 6), "gelu")
    return narrowed_now(y, dtype)


@gluon.jit
def _drain(
    pointers: gl.tuple, norm: gl.tuple, rings: gl.tuple, M: gl.tensor, GROUP: gl.constexpr, sizes: gl.tuple
) -> None:
    x, first_bias, bias, residual, out = pointers
    dtype: gl.constexpr = x.dtype.element_ty
    STEPS: gl.constexpr = sizes[0] // 64
    K: gl.constexpr = sizes[1]
    RELU: gl.constexpr = sizes[4]
    staged = ()
    for i in gl.static_range(len(rings[0]) - 2):
        staged += (gl.allocate_shared_memory(dtype, [64, sizes[2 + i]], swizzled(sizes[2 + i])),)
    first_bias += columns_of(64, acc_layout(64))
    follow_previous_kernel()
    done = 0
    for tile in range(gl.program_id(0), gl.cdiv(M, 128), gl.num_programs(0)):
        row = 128 * tile + 64 * GROUP + rows_of(64, ROWS)
        place = gl.minimum(row, M - 1).to(gl.int64) * K
        rows = normalised(x + place, norm, sizes[2 : 2 + len(staged)], K)
        totals = ()
        for i in gl.static_range(len(staged)):
            staged[i].store(rows[i])
            totals += (gl.zeros(rows[i].shape, gl.float32, acc_layout(sizes[2 + i])),)
        fence_async_shared()
        synchronize()

        first = done * STEPS
        shift = gl.load(first_bias)
        inner = finished((_start_first(staged, take(rings[0], first)),))[0]
        release(rings[0], first)
        for step in range(1, STEPS):
            hidden = _activated(inner, shift, dtype, RELU)
            shift = gl.load(first_bias + 64 * step)
            weights = (take(rings[1], first + step - 1), take(rings[0], first + step))
            await_turn(rings[2], GROUP, first - done + step - 1)
            started = _start_second(totals, hidden, weights[0])
            started += (_start_first(staged, weights[1]),)
            end_turn(rings[2], GROUP)
            results = finished(started)
            totals, inner = results[:-1], results[-1]
            release(rings[1], first + step - 1)
            release(rings[0], first + step)
        hidden = _activated(inner, shift, dtype, RELU)
        totals = finished(_start_second(totals, hidden, take(rings[1], first + STEPS - 1)))
        release(rings[1], first + STEPS - 1)

        for i in gl.static_range(len(staged)):
            staged[i].store(totals[i].to(dtype))
        for i in gl.static_range(len(staged)):
            y = load_part(residual + place, i * sizes[2], sizes[2 + i], K).to(gl.float32)
            y += (1 if RELU else 3) * staged[i].load(ROWS).to(gl.float32) + load_part(
                bias, i * sizes[2], sizes[2 + i], K
            )
            channel = i * sizes[2] + columns_of(sizes[2 + i], ROWS)
            gl.store(out + place + channel, y.to(dtype), (row < M) & (channel < K))
        done += 1


@gluon.jit
def hopper_mlp_kernel(
    first_head: gl.tensor,
    first_tail: gl.tensor,
    second_head: gl.tensor,
    second_tail: gl.tensor,
    pointers: gl.tuple,
    norm: gl.tuple,
    M: int,
    sizes: gl.tuple,
    STAGES: gl.constexpr,
) -> None:
    """sizes: the hidden channels, the row's, and its two parts'. Then whether the activation is ReLU."""
    first, second = given(first_head, first_tail), given(second_head, second_tail)
    rings = (ring_of(first, STAGES), ring_of(second, STAGES), turns())
    fence_async_shared()
    gl.warp_specialize(
        [
            (_drain, (pointers, norm, rings, M, gl.constexpr(0), sizes)),
            (_drain, (pointers, norm, rings, M, gl.constexpr(1), sizes)),
            (_feed, (first, second, rings, M, sizes)),
        ],
        [4, 1],
        [240, 24],
    )
    retire(rings[0][:2] + rings[1][:2] + rings[2:])


def mlp(
    x: Tensor,
    norm: Norm,
    first: Weight,
    first_bias: Tensor,
    second: Weight,
    bias: Tensor,
    *,
    relu: bool = False,
    residual: Tensor | None = None,
) -> Tensor:
    x, (hidden, width) = x.contiguous(), first.values.shape
    usual = x.numel() and aligned(x.view(-1, width), first.values, second.values)
    if not (is_supported("mlp", Shape(x.dtype, width, hidden)) and usual):
        return portable.mlp(x, norm, first, first_bias, second, bias, relu=relu, residual=residual)
    out, rows, widths, gpu = (
        x.new_empty(x.shape),
        x.numel() // width,
        split_head(width),
        device.gpu_of(x.device),
    )
    launch(
        hopper_mlp_kernel,
        (min(gpu.processors, triton.cdiv(rows, 128)),),
        x.device,
        *(boxes(first.values, 64, part) for part in widths),
        *(boxes(second.values, part, 64) for part in widths),
        *((x, first_bias, bias, x if residual is None else residual.contiguous(), out), tuple(norm), rows),
        sizes=tuple(map(gl.constexpr, (hidden, width, *widths, relu))),
        # A stage of both rings is as large as the rows of both groups.
        STAGES=min(4, (gpu.shared_memory - 2048) // (256 * sum(widths)) - 1),
    )
    return out
