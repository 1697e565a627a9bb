"""The relative-position terms of one row of queries on a 64 x 64 grid, kept in shared memory."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from freesam.kernels.cuda.hopper import heads
from freesam.kernels.cuda.hopper.common import (
    PLAIN,
    acc_layout,
    await_copies,
    columns_of,
    finished,
    halves,
    reinterpret,
    rows_of,
    side_by_side,
)
from freesam.kernels.cuda.numerics import LOG2E

# The column terms are stored in the order of the registers, which a thread then reads 16 bytes at a time.
_IN_FOURS = gl.constexpr(gl.BlockedLayout([4], [32], [4], [0]))


@gluon.jit
def _two_flat(x: gl.tensor) -> gl.tuple:
    """Each thread's upper rows of an accumulator, and its lower ones."""
    return gl.split(gl.reshape(gl.permute(gl.reshape(x, (4, 2, 8, 64)), (0, 2, 3, 1)), (2048, 2)))


@gluon.jit
def _in_key_order(by_distance: gl.tensor) -> gl.tensor:
    """Pick, from each query's terms for the 127 distances, the 64 that begin at 63 minus its column."""
    near, far = halves(by_distance)
    query, index = rows_of(64, acc_layout(64)), columns_of(64, acc_layout(64))
    # Flat, so that Triton gathers through shared memory and not with 16 shuffles per value. In two parts,
    # because three warp groups have no more room for that.
    parts = _two_flat(gl.where(index >= 63 - query, near, far))
    wanted = _two_flat((query // 16 * 8 + query % 8) * 64 + ((index + 63 - query) & 63))
    both = gl.join(gl.gather(parts[0], wanted[0], 0), gl.gather(parts[1], wanted[1], 0))
    return gl.reshape(gl.permute(gl.reshape(both, (4, 8, 64, 2)), (0, 3, 1, 2)), (64, 64))


@gluon.jit
def position_terms(
    q: gl.tuple, tables: gl.tensor, row: gl.tensor, scale: gl.tensor, D: gl.constexpr
) -> gl.tuple:
    """The row terms [key row, query] as exponents of two, and the column terms for `column_terms`. It waits
    for the copy of q too."""
    widths, heights = heads.allocate(q[0].dtype, 128, D), heads.allocate(q[0].dtype, 64, D)
    heads.copy_rows(heights, tables + (63 - row) * D, D)
    heads.copy_rows(widths, tables + 128 * D, D)
    await_copies()
    by_row, by_distance = finished((heads.start_scores(q, heights), heads.start_scores(q, widths)))
    for part in gl.static_range(len(q)):
        heights[part]._keep_alive()
        widths[part]._keep_alive()

    by_column = gl.reshape(_in_key_order(by_distance) * (1 / scale), (4, 2, 8, 8, 4, 2))
    by_column = gl.reshape(gl.permute(by_column, (3, 0, 2, 4, 1, 5)), (4096,))
    columns = gl.allocate_shared_memory(
        gl.float32, [4096], PLAIN, gl.convert_layout(by_column, _IN_FOURS, True)
    )
    by_row = gl.reshape(gl.permute(by_row * LOG2E, (1, 0)), (4096,))
    rows = gl.allocate_shared_memory(gl.float32, [4096], PLAIN, by_row)
    return reinterpret(rows, gl.float32, [64, 64], PLAIN), columns


@gluon.jit
def column_terms(stored: gl.shared_memory_descriptor) -> gl.tensor:
    """For two rows of keys, in the units of q @ k.T."""
    x = gl.reshape(stored.load(_IN_FOURS), (8, 4, 8, 4, 2, 2))
    x = gl.reshape(gl.permute(x, (1, 4, 2, 0, 3, 5)), (64, 64))
    return gl.convert_layout(side_by_side(x, x), acc_layout(128), True)
