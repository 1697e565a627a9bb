"""Norms and rotary positions on q and k, in the matmul's epilogue. A thread holds both channels of a pair."""

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from freesam.kernels.cuda.hopper.common import acc_layout, columns_of, halves, rows_of, side_by_side
from freesam.kernels.cuda.hopper.rotation import stored
from freesam.kernels.operands import Angles


def angle_arguments(angles: Angles | None) -> tuple[Tensor | int, ...]:
    """For the kernel: the table and its length, or nothing."""
    if angles is None:
        return ()
    if "hopper" not in angles.packed:  # the 16 channels that a thread has of a row, side by side
        by_thread = angles.table.unflatten(1, (8, 4, 2)).transpose(1, 2)
        angles.packed["hopper"] = by_thread.to(torch.float16, memory_format=torch.contiguous_format)
    return angles.packed["hopper"], len(angles.table)


@gluon.jit
def fetch_angles(table: gl.tensor, tokens: gl.tensor, row: gl.tensor) -> gl.tensor:
    """Those of the matmul's 64 rows from `row` on, as an accumulator holds them."""
    angles = gl.load(table + (row + rows_of(64, stored(4))) % tokens * 64 + columns_of(64, stored(4)))
    angles = gl.reshape(gl.permute(gl.reshape(angles, (64, 4, 8, 2)), (0, 2, 1, 3)), (64, 64))
    return gl.convert_layout(angles, acc_layout(64), True)


@gluon.jit
def _pairs(head: gl.tensor, HALVES: gl.constexpr) -> gl.tuple:
    return halves(head) if HALVES else gl.split(gl.reshape(head, (64, 32, 2)))


@gluon.jit
def _adjusted_head(
    head: gl.tensor, third: gl.tensor, norm: gl.tuple, angles: gl.tensor, HALVES: gl.constexpr
) -> gl.tensor:
    """One head of q, k or v, as `third` is 0, 1 or more.

    Each fma is written out. Of a sum of two products, the compiler would fuse either, depending on the tile.
    """
    if third < 2:
        if len(norm) > 0:
            channel = 64 * third + columns_of(64, acc_layout(64))
            if len(norm) == 3:
                head -= gl.sum(head, 1)[:, None] * (1 / 64)
            head *= gl.rsqrt(gl.sum(gl.fma(head, head, gl.zeros_like(head)), 1) * (1 / 64) + norm[0])[:, None]
            head *= gl.load(norm[1] + channel)
            if len(norm) == 3:
                head += gl.load(norm[2] + channel)
        if angles is not None:
            first, second = _pairs(head, HALVES)
            cos, sin = _pairs(angles.to(gl.float32), HALVES)
            first, second = gl.fma(first, cos, -second * sin), gl.fma(second, cos, first * sin)
            both = side_by_side(first, second) if HALVES else gl.reshape(gl.join(first, second), (64, 64))
            head = gl.convert_layout(both, acc_layout(64), True)
    return head


@gluon.jit
def adjusted(y: gl.tensor, column: gl.tensor, norm: gl.tuple, angles: gl.tensor, plan: gl.tuple) -> gl.tensor:
    """The one or two heads from `column` on. norm: from `norm_arguments`. angles: from `fetch_angles`."""
    C: gl.constexpr = plan.N // 3
    if y.shape[1] == 64:
        y = _adjusted_head(y, column // C, norm, angles, plan.halves)
    else:
        left, right = halves(y)
        left = _adjusted_head(left, column // C, norm, angles, plan.halves)
        right = _adjusted_head(right, (column + 64) // C, norm, angles, plan.halves)
        y = gl.convert_layout(side_by_side(left, right), acc_layout(128), True)
    return y
