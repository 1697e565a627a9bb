"""What the Hopper kernels share: layouts, ring buffers and programmatic dependent launch."""

from typing import Any

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from freesam.kernels.cuda.launch import OPTIONS, on_device_of
from freesam.kernels.precompile import start

# A bulk copy's base and row pitch must be multiples of this many bytes.
ALIGNMENT = 16

# For vectors in shared memory.
PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))

# What Gluon has renamed since Triton 3.6. An old name may live on as a stub that raises.
synchronize = getattr(gl, "thread_barrier", None) or gl.barrier  # among the warps of one partition
async_load = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
reinterpret = (
    getattr(gl.shared_memory_descriptor, "reinterpret", None) or gl.shared_memory_descriptor._reinterpret
)


@gluon.constexpr_function
def acc_layout(columns: int, bits: int = 16, warps: int = 4) -> gl.NVMMADistributedLayout:
    """The layout of a warp group's accumulator, for operands of `bits`. A thread has columns 8j + 2t and
    8j + 2t + 1 of rows g and g + 8 of its warp's 16, where g, t = divmod(lane, 4)."""
    return gl.NVMMADistributedLayout([3, 0], [warps, 1], [16, columns, 256 // bits])


@gluon.constexpr_function
def left_operand(columns: int, warps: int = 4) -> gl.DotOperandLayout:
    """The register layout of the 16-bit left operand of a matmul with `columns` output columns."""
    return gl.DotOperandLayout(0, acc_layout(columns, 16, warps), 2)


@gluon.constexpr_function
def swizzled(columns: int, bits: int = 16) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(min(128, columns * bits // 8), bits, rank=2)


@gluon.constexpr_function
def by_rows(columns: int, warps: int = 4) -> gl.BlockedLayout:
    """For moving 16-bit rows to and from memory, 16 bytes per thread."""
    across = min(8, columns // 8)
    return gl.BlockedLayout([1, 8], [32 // across, across], [warps, 1], [1, 0])


@gluon.jit
def rows_of(COUNT: gl.constexpr, layout: gl.constexpr) -> gl.tensor:
    return gl.arange(0, COUNT, gl.SliceLayout(1, layout))[:, None]


@gluon.jit
def columns_of(COUNT: gl.constexpr, layout: gl.constexpr) -> gl.tensor:
    return gl.arange(0, COUNT, gl.SliceLayout(0, layout))[None, :]


@gluon.jit
def halves(x: gl.tensor) -> gl.tuple:
    """The left and right half of an accumulator. No value changes its register."""
    HALF: gl.constexpr = x.shape[1] // 2
    left, right = gl.split(gl.permute(gl.reshape(x, (x.shape[0], 2, HALF)), (0, 2, 1)))
    layout: gl.constexpr = acc_layout(HALF, 16, gl.num_warps())
    return gl.convert_layout(left, layout, True), gl.convert_layout(right, layout, True)


@gluon.jit
def side_by_side(left: gl.tensor, right: gl.tensor) -> gl.tensor:
    """What `halves` undoes, but for its layout."""
    return gl.reshape(gl.permute(gl.join(left, right), (0, 2, 1)), (left.shape[0], 2 * left.shape[1]))


@gluon.jit
def finished(started: gl.tuple, PENDING: gl.constexpr = 0) -> gl.tuple:
    """The accumulators of the matmuls `started`, once all but the PENDING latest are done."""
    done = warpgroup_mma_wait(PENDING, started)
    if len(started) == 1:
        done = (done,)
    return done


@gluon.jit
def await_copies() -> None:
    """Until the tensor cores may read all that `async_load` has started."""
    async_copy.commit_group()
    async_copy.wait_group(0)
    fence_async_shared()
    synchronize()


@gluon.jit
def share_of(tasks: gl.tensor) -> gl.tuple:
    """The start and the end of this block's contiguous share."""
    block, blocks = gl.program_id(0), gl.num_programs(0)
    return block * tasks // blocks, (block + 1) * tasks // blocks


@gluon.jit
def buffers(box: gl.tensor, COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(box.dtype, [COUNT, box.block_shape[0], box.block_shape[1]], box.layout)


@gluon.jit
def barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    """Each must be given to `retire` after its last use, also if it has none."""
    made = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(COUNT):
        mbarrier.init(made.index(i), count=ARRIVALS)
    return made


@gluon.jit
def retire(groups: gl.tuple) -> None:
    """Invalidate the barriers. Otherwise Triton hands a dead barrier's memory to other buffers, and the GPU
    writes the barrier back over them when it switches to another process."""
    for group in gl.static_range(len(groups)):
        for i in gl.static_range(gl.constexpr(groups[group].shape[0])):
            mbarrier.invalidate(groups[group].index(i))


@gluon.jit
def turns(GROUPS: gl.constexpr = 2) -> gl.shared_memory_descriptor:
    """Barriers for warp groups to take turns on the tensor cores (ping-pong). Otherwise they run in lockstep:
    all multiply slowly, and then all leave the tensor cores idle."""
    return barriers(GROUPS, 1)


@gluon.jit
def await_turn(order: gl.shared_memory_descriptor, GROUP: gl.constexpr, count: gl.tensor) -> None:
    mbarrier.wait(order.index(GROUP), (count + (0 if GROUP == 0 else 1) + 1) & 1)


@gluon.jit
def end_turn(order: gl.shared_memory_descriptor, GROUP: gl.constexpr) -> None:
    mbarrier.arrive(order.index((GROUP + 1) % order.shape[0]))


@gluon.jit
def narrowed_now(x: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """A cast that LLVM cannot move. Otherwise it delays the arithmetic before it until this group's turn."""
    if dtype == gl.float16:
        y = gl.inline_asm_elementwise("cvt.rn.f16x2.f32 $0, $2, $1;", "=r,f,f", [x], gl.float16, False, 2)
    else:
        y = gl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,f,f", [x], gl.bfloat16, False, 2)
    return y


@gluon.jit
def follow_previous_kernel() -> None:
    """Let the next kernel start to launch, and wait until the one before has written its results.

    Every thread of every kernel here calls this before it touches global memory.
    """
    gl.inline_asm_elementwise(
        "griddepcontrol.launch_dependents; griddepcontrol.wait; mov.b32 $0, 0;",
        "=r,~{memory}",
        [],
        dtype=gl.int32,
        is_pure=False,
        pack=1,
    )


def aligned(*matrices: Tensor) -> bool:
    return all(
        x.stride(-1) == 1
        and x.data_ptr() % ALIGNMENT == 0
        and x.stride(-2) * x.element_size() % ALIGNMENT == 0
        for x in matrices
    )


def boxes(matrix: Tensor | None, rows: int, columns: int) -> TensorDescriptor | None:
    """A TMA descriptor that copies `rows` x `columns` of a matrix at a time."""
    if matrix is None or rows == 0 or columns == 0:
        return None
    return TensorDescriptor.from_tensor(matrix, [rows, columns], swizzled(columns, 8 * matrix.element_size()))


def launch(
    kernel: Any, grid: tuple[int, ...], device: torch.device, *arguments: Any, **constants: Any
) -> None:
    with on_device_of(device):
        start(kernel, grid, *arguments, **OPTIONS | {"num_warps": 4} | constants, launch_pdl=True)
