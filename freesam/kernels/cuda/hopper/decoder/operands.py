"""The decoder's operands: fp32 image tokens in registers, and matrices in shared memory as two fp16 parts.

An accumulator gives a thread two neighbouring columns, and a load is fastest with four. So on the chip, each
16 channels are shuffled, in the same way in every operand.
"""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma

from freesam.kernels.cuda import launch as device
from freesam.kernels.cuda.hopper.common import (
    PLAIN,
    acc_layout,
    columns_of,
    finished,
    left_operand,
    narrowed_now,
    rows_of,
    swizzled,
)

WARPS = gl.constexpr(8)
RUN = gl.constexpr(128)  # image tokens
C = gl.constexpr(256)
PROBES = gl.constexpr(64)  # at a time

_MATRIX = gl.constexpr(gl.BlockedLayout([1, 16], [8, 4], [8, 1], [1, 0]))


def suits(tokens: int, width: int) -> bool:
    return width == C.value and tokens % RUN.value == 0


def blocks_for(runs: int, gpu: torch.device) -> int:
    return min(runs, device.gpu_of(gpu).processors)


@gluon.constexpr_function
def as_loaded(columns: int) -> gl.DistributedLinearLayout:
    """A run's 32 or 64 channels, in their order in memory."""
    return gl.DistributedLinearLayout(
        reg_bases=[[0, 1], [0, 2], [8, 0], *([0, column] for column in (16, 32) if column < columns)],
        lane_bases=[[0, 4], [0, 8], [1, 0], [2, 0], [4, 0]],
        warp_bases=[[16, 0], [32, 0], [64, 0]],
        block_bases=[],
        shape=[128, columns],
    )


@gluon.jit
def _shuffled(x: gl.tensor) -> gl.tensor:
    parts = gl.reshape(x, (x.shape[0], x.shape[1] // 16, 4, 2, 2))
    return gl.reshape(gl.permute(parts, (0, 1, 3, 2, 4)), x.shape)


@gluon.jit
def _in_memory(channel: gl.tensor) -> gl.tensor:
    """Where the chip's channel is."""
    return channel & ~14 | (channel & 6) << 1 | (channel & 8) >> 2


@gluon.jit
def keep(vector: gl.tensor) -> gl.shared_memory_descriptor:
    """C values in shared memory. The image tokens would push them out of L1."""
    channel = gl.arange(0, C, gl.BlockedLayout([1], [32], [WARPS], [0]))
    return gl.allocate_shared_memory(gl.float32, [C], PLAIN, gl.load(vector + _in_memory(channel)))


@gluon.jit
def load(start: gl.tensor, WIDTH: gl.constexpr, rows: gl.tensor = None) -> gl.tensor:
    """WIDTH channels from `start` on, as an accumulator. rows: each token's offset, unless all share them."""
    pointers = start + columns_of(WIDTH, as_loaded(WIDTH))
    if rows is None:
        x = gl.broadcast(gl.load(pointers), rows_of(RUN, as_loaded(WIDTH)))[0]
    else:
        x = gl.load(pointers + gl.convert_layout(rows, gl.SliceLayout(1, as_loaded(WIDTH)), True)[:, None])
    return gl.convert_layout(_shuffled(x), acc_layout(WIDTH, 16, WARPS), True)


@gluon.jit
def store(start: gl.tensor, x: gl.tensor, pitch: gl.tensor) -> None:
    """An accumulator, with its channels back in their order."""
    parts = gl.reshape(x, (x.shape[0], x.shape[1] // 16, 2, 4, 2))
    layout: gl.constexpr = as_loaded(x.shape[1])
    x = gl.convert_layout(gl.reshape(gl.permute(parts, (0, 1, 3, 2, 4)), x.shape), layout, True)
    gl.store(start + rows_of(x.shape[0], layout) * pitch + columns_of(x.shape[1], layout), x)


@gluon.jit
def prefetch(start: gl.tensor, TOKENS: gl.constexpr) -> None:
    """Have L2 fetch this many image tokens."""
    lines = start + 32 * gl.arange(0, TOKENS * C // 32, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    code: gl.constexpr = "prefetch.global.L2 [$1]; mov.b32 $0, 0;"
    gl.inline_asm_elementwise(code, "=r,l", [lines.to(gl.int64)], gl.int32, False, 1)


@gluon.jit
def tokens_of(run: gl.tensor) -> gl.tensor:
    return run * RUN + gl.arange(0, RUN, gl.SliceLayout(1, acc_layout(32, 16, WARPS)))


@gluon.jit
def allocate(ROWS: gl.constexpr, COLUMNS: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(gl.float16, [2, ROWS, COLUMNS], swizzled(COLUMNS))


@gluon.jit
def parts_of(matrix: gl.shared_memory_descriptor) -> gl.tuple:
    """Through a zero that LLVM cannot move. Or it would make all descriptors before the loop, and spill."""
    zero = gl.inline_asm_elementwise("mov.u32 $0, %ctaid.z;", "=r", [], gl.int32, False, 1)
    return matrix.index(zero), matrix.index(zero + 1)


@gluon.jit
def fetch(
    into: gl.shared_memory_descriptor, source: gl.tensor, distance: gl.tensor, ROWS_ARE_CHANNELS: gl.constexpr
) -> None:
    """Copy a matrix whose parts are `distance` apart. Its columns are channels."""
    row = rows_of(into.shape[1], _MATRIX)
    if ROWS_ARE_CHANNELS:
        row = _in_memory(row)
    source += row * into.shape[2] + columns_of(into.shape[2], _MATRIX)
    parts = (gl.load(source), gl.load(source + distance))
    for i in gl.static_range(2):
        into.index(i).store(_shuffled(parts[i]))


@gluon.jit
def start_product(a: gl.tuple, b: gl.tuple, total: gl.tensor) -> gl.tensor:
    """Begin total += a @ b, as three matmuls."""
    total = warpgroup_mma(a[1], b[0], total, is_async=True)
    total = warpgroup_mma(a[0], b[1], total, is_async=True)
    return warpgroup_mma(a[0], b[0], total, is_async=True)


@gluon.jit
def as_left(x: gl.tensor, COLUMNS: gl.constexpr) -> gl.tuple:
    """The parts of x, for a product with this many columns."""
    high = narrowed_now(x, gl.float16)
    low = narrowed_now(x - high.to(gl.float32), gl.float16)
    layout: gl.constexpr = left_operand(COLUMNS, gl.num_warps())
    return gl.convert_layout(high, layout, True), gl.convert_layout(low, layout, True)


@gluon.jit
def add_product(
    total: gl.tensor, x: gl.tensor, matrix: gl.shared_memory_descriptor, START: gl.constexpr
) -> gl.tensor:
    """Begin total += x @ matrix.T, for x's channels from START on, and wait for the product before."""
    high, low = parts_of(matrix)
    right = (
        high.slice(START, x.shape[1], 1).permute((1, 0)),
        low.slice(START, x.shape[1], 1).permute((1, 0)),
    )
    return finished((start_product(as_left(x, total.shape[1]), right, total),), 3)[0]


@gluon.jit
def zeros(COLUMNS: gl.constexpr) -> gl.tensor:
    return gl.zeros((RUN, COLUMNS), gl.float32, acc_layout(COLUMNS, 16, WARPS))
