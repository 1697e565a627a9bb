"""Heads that the copy engine moves as boxes of a grid's tokens, and the rings that they pass through.

It gives zeros past the end of the grid and of a head. A ring is its `ready` and its `free` barriers.
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from freesam.kernels.cuda.hopper import heads
from freesam.kernels.cuda.hopper.common import reinterpret, swizzled


def _widths(size: int) -> list[int]:
    return [heads.width_of(part, size) for part in range(heads.parts_of(size))]


def token_bytes(size: int) -> int:
    """What one token's head takes in shared memory."""
    return 2 * sum(_widths(size))


def descriptors(grid: Tensor, *tokens: int) -> list[TensorDescriptor | None]:
    """For each of a head's two parts, boxes of one head of these `tokens` of a grid [..., heads, size]."""
    made = [
        TensorDescriptor.from_tensor(
            grid, [*tokens, 1, width], gl.NVMMASharedLayout(2 * width, 16, rank=grid.dim())
        )
        for width in _widths(grid.shape[-1])
    ]
    return [*made, None][:2]


@gluon.constexpr_function
def _stacked(count: int, shape: list[int]) -> list[int]:
    return [count, *shape]


@gluon.jit
def _buffer(box: gl.tensor, COUNT: gl.constexpr, ROWS: gl.constexpr) -> gl.tuple:
    WIDTH: gl.constexpr = box.block_shape[-1]
    matrices = gl.allocate_shared_memory(box.dtype, [COUNT, ROWS, WIDTH], swizzled(WIDTH))
    BOXES: gl.constexpr = COUNT * ROWS * WIDTH // box.block_type.numel
    return matrices, reinterpret(matrices, box.dtype, _stacked(BOXES, box.block_shape), box.layout)


@gluon.jit
def box_buffers(source: gl.tuple, COUNT: gl.constexpr, ROWS: gl.constexpr) -> gl.tuple:
    """For each part, COUNT matrices of ROWS tokens, and the same memory as boxes."""
    matrices = ()
    boxes = ()
    for part in gl.static_range(len(source)):
        matrix, box = _buffer(source[part], COUNT, ROWS)
        matrices += (matrix,)
        boxes += (box,)
    return matrices, boxes


@gluon.jit
def claim(ring: gl.tuple, count: gl.tensor, BYTES: gl.constexpr) -> gl.tuple:
    """Wait until a ring has room for its `count`-th contents. Gives their stage and their barrier."""
    stage = count % ring[0].shape[0]
    mbarrier.wait(ring[1].index(stage), count // ring[0].shape[0] & 1 ^ 1)
    mbarrier.expect(ring[0].index(stage), BYTES)
    return stage, ring[0].index(stage)


@gluon.jit
def arrival(ring: gl.tuple, count: gl.tensor) -> gl.tensor:
    """Wait for a ring's `count`-th contents. Gives their stage."""
    stage = count % ring[0].shape[0]
    mbarrier.wait(ring[0].index(stage), count // ring[0].shape[0] & 1)
    return stage
