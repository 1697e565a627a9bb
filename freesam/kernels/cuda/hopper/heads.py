"""Attention heads, held as a tuple of parts: 64 channels and, for a larger head, 16 or 32 more."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma

from freesam.kernels.cuda.hopper.common import (
    acc_layout,
    async_load,
    by_rows,
    columns_of,
    left_operand,
    rows_of,
    swizzled,
)

SIZES = (64, 80)  # with positions
PLAIN_SIZES = range(56, 97, 8)


@gluon.constexpr_function
def parts_of(size: int) -> int:
    return 1 if size <= 64 else 2


@gluon.constexpr_function
def width_of(part: int, size: int) -> int:
    return 64 if part == 0 else 16 if size <= 80 else 32


@gluon.jit
def allocate(dtype: gl.constexpr, ROWS: gl.constexpr, D: gl.constexpr) -> gl.tuple:
    parts = ()
    for part in gl.static_range(parts_of(D)):
        parts += (gl.allocate_shared_memory(dtype, [ROWS, width_of(part, D)], swizzled(width_of(part, D))),)
    return parts


@gluon.jit
def at(parts: gl.tuple, stage: gl.tensor) -> gl.tuple:
    """One stage of each part's ring buffer."""
    chosen = ()
    for part in gl.static_range(len(parts)):
        chosen += (parts[part].index(stage),)
    return chosen


@gluon.jit
def copy_rows(into: gl.tuple, source: gl.tensor, PITCH: gl.constexpr, D: gl.constexpr = 128) -> None:
    """Start to copy consecutive rows from memory, with zeros after their first D channels."""
    for part in gl.static_range(len(into)):
        rows = rows_of(into[part].shape[0], by_rows(into[part].shape[1]))
        columns = 64 * part + columns_of(into[part].shape[1], by_rows(into[part].shape[1]))
        inside = None
        if 64 * part + into[part].shape[1] > D:
            inside = columns < D
        async_load(into[part], source + rows * PITCH + columns, inside)


@gluon.jit
def to_registers(q: gl.tuple) -> gl.tuple:
    parts = ()
    for part in gl.static_range(len(q)):
        parts += (q[part].load(left_operand(64)),)
    return parts


@gluon.jit
def _as_left(x: gl.tensor, COLUMNS: gl.constexpr) -> gl.tensor:
    if isinstance(x, gl.tensor):
        x = gl.convert_layout(x, left_operand(COLUMNS), True)
    return x


@gluon.jit
def start_scores(q: gl.tuple, k: gl.tuple, terms: gl.tensor = None) -> gl.tensor:
    """Begin q @ k.T + terms. k is in shared memory, and q is there or in registers."""
    KEYS: gl.constexpr = k[0].shape[0]
    total = gl.zeros((64, KEYS), gl.float32, acc_layout(KEYS)) if terms is None else terms
    for part in gl.static_range(len(q)):
        left, right = _as_left(q[part], KEYS), k[part].permute((1, 0))
        total = warpgroup_mma(left, right, total, use_acc=part > 0 or terms is not None, is_async=True)
    return total


@gluon.jit
def zeros(D: gl.constexpr) -> gl.tuple:
    parts = ()
    for part in gl.static_range(parts_of(D)):
        parts += (gl.zeros((64, width_of(part, D)), gl.float32, acc_layout(width_of(part, D))),)
    return parts


@gluon.jit
def start_mixing(totals: gl.tuple, weights: gl.tensor, v: gl.tuple, ADDING: gl.constexpr = True) -> gl.tuple:
    """Begin totals += weights @ v."""
    started = ()
    for part in gl.static_range(len(v)):
        left = gl.convert_layout(weights, left_operand(v[part].shape[1]), True)
        started += (warpgroup_mma(left, v[part], totals[part], use_acc=ADDING, is_async=True),)
    return started


@gluon.jit
def per_row(vector: gl.tensor, like: gl.tensor) -> gl.tensor:
    """A number for each row, ready to be broadcast over an accumulator of any width."""
    return gl.convert_layout(vector, gl.SliceLayout(1, like.type.layout), True)[:, None]


@gluon.jit
def output(total: gl.tensor, inverse: gl.tensor, bias: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """A part of the result, laid out for storing."""
    WIDTH: gl.constexpr = total.shape[1]
    y = total * per_row(inverse, total) + bias[None, :]
    return gl.convert_layout(y.to(dtype), by_rows(WIDTH))
