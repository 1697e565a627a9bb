"""LayerNorm, the qkv matmul and attention in small windows, so that q, k and v never reach memory.

A warp group takes an 8 x 8 patch of the grid, head by head. Its rows are in Z-order, in which any smaller
window's tokens, and any four that are pooled, are neighbours.
"""

from typing import NamedTuple

import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma

from freesam.kernels import reference
from freesam.kernels.backend import Shape
from freesam.kernels.cuda import launch as device
from freesam.kernels.cuda import narrow, plain_windows
from freesam.kernels.cuda.hopper import heads
from freesam.kernels.cuda.hopper.common import (
    acc_layout,
    aligned,
    boxes,
    by_rows,
    columns_of,
    finished,
    follow_previous_kernel,
    launch,
    left_operand,
    retire,
    rows_of,
    synchronize,
)
from freesam.kernels.cuda.hopper.shapes import is_supported
from freesam.kernels.cuda.hopper.streaming import ROWS, fill, given, normalised, release, ring_of, take
from freesam.kernels.cuda.numerics import LOG2E
from freesam.kernels.cuda.softmax import split_head
from freesam.kernels.operands import Norm, Weight

SIDE = 8
_SHUFFLE = gl.constexpr("shfl.sync.bfly.b32 $0, $1, $2, 31, -1;")


@gluon.jit
def _feed(weights: gl.tuple, ring: gl.tuple, patches: gl.tensor, plan: gl.tuple) -> None:
    """For each head: the weights of its k, v and q."""
    PARTS: gl.constexpr = len(plan.widths)
    follow_previous_kernel()
    count = 0
    for _ in range(2 * gl.program_id(0), patches, 2 * gl.num_programs(0)):
        for step in range(3 * plan.heads):
            row = ((step + 1) % 3 * plan.heads + step // 3) * plan.D
            corners = ()
            for i in gl.static_range(len(weights)):
                corners += ((row + i // PARTS * 64, i % PARTS * plan.widths[0]),)
            fill(ring, count, weights, corners, plan.stage_bytes)
            count += 1


@gluon.jit
def _projected(x: gl.tuple, ring: gl.tuple, count: gl.tensor, D: gl.constexpr) -> gl.tuple:
    """A head of q, k or v. Channels from D on belong to the next head."""
    weights = take(ring, count)
    zeros = heads.zeros(D)
    started = ()
    for part in gl.static_range(len(zeros)):
        total = zeros[part]
        for i in gl.static_range(len(x)):
            left = gl.convert_layout(x[i], left_operand(zeros[part].shape[1]), True)
            total = warpgroup_mma(left, weights[part * len(x) + i], total, use_acc=i > 0, is_async=True)
        started += (total,)
    done = finished(started)
    release(ring, count)
    return done


@gluon.jit
def _pooled(q: gl.tensor) -> gl.tensor:
    """Each row becomes the maximum of its four. They are held by lanes 4 and 8 apart."""
    for distance in gl.static_range(1, 3):
        lanes = gl.full(q.shape, 4 * distance, gl.int32, q.type.layout)
        q = gl.maximum(q, gl.inline_asm_elementwise(_SHUFFLE, "=f,f,r", [q, lanes], gl.float32, False, 1))
    return q


@gluon.jit
def _token(patch: gl.tensor, row: gl.tensor, W: gl.constexpr, SIDE: gl.constexpr) -> gl.tensor:
    """Where a patch's row lies in a grid of this width, whose patches have this side."""
    y = patch // (W // SIDE) * SIDE + (row >> 1 & 1) + (row >> 2 & 2) + (row >> 3 & 4)
    x = patch % (W // SIDE) * SIDE + (row & 1) + (row >> 1 & 2) + (row >> 2 & 4)
    return y.to(gl.int64) * W + x


@gluon.jit
def _head_of(vector: gl.tensor, PART: gl.constexpr, like: gl.tensor, D: gl.constexpr) -> gl.tensor:
    channel = 64 * PART + gl.arange(0, like.shape[1], gl.SliceLayout(0, like.type.layout))
    return gl.load(vector + channel, channel < D, 0.0)


@gluon.jit
def _attend(
    pointers: gl.tuple,
    norm: gl.tuple,
    ring: gl.tuple,
    patches: gl.tensor,
    scale: gl.tensor,
    GROUP: gl.constexpr,
    plan: gl.tuple,
) -> None:
    x, bias, out = pointers
    dtype: gl.constexpr = x.dtype.element_ty
    D: gl.constexpr = plan.D
    C: gl.constexpr = plan.heads * D
    keys = heads.allocate(dtype, 64, D)
    values = heads.allocate(dtype, 64, D)
    follow_previous_kernel()
    done = 0
    for pair in range(2 * gl.program_id(0), patches, 2 * gl.num_programs(0)):
        patch = gl.minimum(pair + GROUP, patches - 1)
        loaded = normalised(
            x + _token(patch, rows_of(64, ROWS), plan.W, 8) * plan.K, norm, plan.widths, plan.K
        )
        rows = ()
        for i in gl.static_range(len(loaded)):
            rows += (gl.convert_layout(loaded[i], left_operand(64)),)
        for head in range(plan.heads):
            count = 3 * (done * plan.heads + head)
            k = _projected(rows, ring, count, D)
            synchronize()  # every warp is done with the last head's keys and values
            for part in gl.static_range(len(k)):
                keys[part].store(k[part].to(dtype))
            v = _projected(rows, ring, count + 1, D)
            for part in gl.static_range(len(v)):
                values[part].store(v[part].to(dtype))
            fence_async_shared()
            synchronize()
            wide = _projected(rows, ring, count + 2, D)
            q = ()
            for part in gl.static_range(len(wide)):
                y = _pooled(wide[part]) if plan.stride == 2 else wide[part]
                y += _head_of(bias + head * D, part, y, D)[None, :]
                q += (
                    gl.where(64 * part + columns_of(y.shape[1], acc_layout(y.shape[1])) < D, y, 0.0).to(
                        dtype
                    ),
                )

            scores = finished((heads.start_scores(q, keys),))[0] * (scale * LOG2E)
            if plan.tokens < 64:
                window = rows_of(64, acc_layout(64)) // plan.tokens
                scores = gl.where(window == columns_of(64, acc_layout(64)) // plan.tokens, scores, -1e30)
            powers = gl.exp2(scores - gl.max(scores, 1)[:, None])
            mixed = finished(heads.start_mixing(heads.zeros(D), powers.to(dtype), values, False))
            inverse = 1 / gl.sum(powers, 1)
            for part in gl.static_range(len(mixed)):
                y = heads.output(
                    mixed[part], inverse, _head_of(bias + 2 * C + head * D, part, mixed[part], D), dtype
                )
                row = rows_of(64, by_rows(y.shape[1]))
                channel = 64 * part + columns_of(y.shape[1], by_rows(y.shape[1]))
                token = _token(patch, row // plan.stride**2, plan.W // plan.stride, 8 // plan.stride)
                gl.store(out + token * C + head * D + channel, y, (row % plan.stride**2 == 0) & (channel < D))
        done += 1


@gluon.jit
def hopper_patch_attention_kernel(
    head_by_head: gl.tensor,
    head_by_tail: gl.tensor,
    tail_by_head: gl.tensor,
    tail_by_tail: gl.tensor,
    pointers: gl.tuple,
    norm: gl.tuple,
    patches: int,
    scale: float,
    plan: gl.tuple,
) -> None:
    """The descriptors are for the parts of an attention head, by the parts of a row."""
    weights = given(head_by_head, head_by_tail)
    if tail_by_head is not None:
        weights += given(tail_by_head, tail_by_tail)
    ring = ring_of(weights, plan.stages)
    fence_async_shared()
    gl.warp_specialize(
        [
            (_attend, (pointers, norm, ring, patches, scale, gl.constexpr(0), plan)),
            (_attend, (pointers, norm, ring, patches, scale, gl.constexpr(1), plan)),
            (_feed, (weights, ring, patches, plan)),
        ],
        [4, 1],
        [240, 24],
    )
    retire(ring[:2])


class Plan(NamedTuple):
    """Everything about a launch that the kernel is compiled for."""

    W: int
    K: int
    widths: tuple[int, ...]  # of a row's parts
    heads: int
    D: int
    tokens: int  # of a window
    stride: int  # 2 if the queries are pooled
    stages: int
    stage_bytes: int


def norm_attention(
    x: Tensor, norm: Norm, weight: Weight, bias: Tensor, count: int, window: int, scale: float, pooled: bool
) -> Tensor:
    x, (batch, height, width, inputs), size = x.contiguous(), x.shape, len(bias) // (3 * count)
    if not (
        is_supported("norm_attention", Shape(x.dtype, size, inputs)) and batch and aligned(x, weight.values)
    ):
        steps = narrow.norm_linear, plain_windows.window_attention
        return reference.norm_attention(x, norm, weight, bias, count, window, scale, pooled, steps=steps)
    stride, gpu, widths = 1 + pooled, device.gpu_of(x.device), split_head(inputs)
    heights = 64, heads.width_of(1, size) if size > 64 else 0
    stage_bytes = 2 * sum(heights) * sum(widths)
    # Beside the ring there are both groups' keys and values, and room to change layouts.
    stages = min(6, (gpu.shared_memory - 512 * sum(heights) - 40 * 1024) // stage_bytes)
    parts = tuple(gl.constexpr(part) for part in widths if part)
    plan = Plan(width, inputs, parts, count, size, window**2, stride, stages, stage_bytes)
    out = x.new_empty((batch, height // stride, width // stride, count * size))
    patches = batch * height * width // SIDE**2
    launch(
        hopper_patch_attention_kernel,
        (min(gpu.processors, triton.cdiv(patches, 2)),),
        x.device,
        *(boxes(weight.values, rows, columns) for rows in heights for columns in widths),
        *((x, bias, out), tuple(norm), patches, scale),
        plan=Plan._make(field if field is parts else gl.constexpr(field) for field in plan),
    )
    return out
