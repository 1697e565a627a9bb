"""Rotary positions in the matmul's epilogue, for heads of 64. A thread holds both channels of a pair."""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from freesam.kernels.cuda.hopper.common import acc_layout, columns_of, halves, rows_of, side_by_side
from freesam.kernels.cuda.hopper.rotation import stored


def by_thread(table: Tensor) -> Tensor:
    """`Rotary.table`, with the 16 channels that a thread has of a row side by side."""
    return table.view(-1, 8, 4, 2).transpose(1, 2).contiguous()


@gluon.jit
def fetch_angles(table: gl.tensor, row: gl.tensor, tokens: gl.tensor) -> gl.tensor:
    """64 rows of the table that `by_thread` gave, from the matmul's `row` on, as an accumulator holds them."""
    angles = gl.load(table + (row + rows_of(64, stored(4))) % tokens * 64 + columns_of(64, stored(4)))
    angles = gl.reshape(gl.permute(gl.reshape(angles, (64, 4, 8, 2)), (0, 2, 1, 3)), (64, 64))
    return gl.convert_layout(angles, acc_layout(64), True)


@gluon.jit
def _pairs(head: gl.tensor, HALVES: gl.constexpr) -> gl.tuple:
    return halves(head) if HALVES else gl.split(gl.reshape(head, (64, 32, 2)))


@gluon.jit
def _turned_head(head: gl.tensor, angles: gl.tensor, wanted: gl.tensor, HALVES: gl.constexpr) -> gl.tensor:
    if wanted:
        first, second = _pairs(head, HALVES)
        cos, sin = _pairs(angles.to(gl.float32), HALVES)
        first, second = first * cos - second * sin, second * cos + first * sin
        both = side_by_side(first, second) if HALVES else gl.reshape(gl.join(first, second), (64, 64))
        head = gl.convert_layout(both, acc_layout(64), True)
    return head


@gluon.jit
def turned(y: gl.tensor, angles: gl.tensor, count: gl.tensor, HALVES: gl.constexpr) -> gl.tensor:
    """One or two heads, with those among the first `count` columns turned: the others are values."""
    if y.shape[1] == 64:
        y = _turned_head(y, angles, count > 0, HALVES)
    else:
        left, right = halves(y)
        left = _turned_head(left, angles, count > 0, HALVES)
        right = _turned_head(right, angles, count > 64, HALVES)
        y = gl.convert_layout(side_by_side(left, right), acc_layout(128), True)
    return y
