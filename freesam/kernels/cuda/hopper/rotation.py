"""The Hadamard rotation on the tensor cores, and the rounding to int8 that follows it."""

import functools

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma

from freesam.kernels.cuda.hopper.common import (
    acc_layout,
    by_rows,
    columns_of,
    finished,
    halves,
    left_operand,
    rows_of,
    swizzled,
)
from freesam.kernels.reference.quantize import hadamard


@gluon.constexpr_function
def stored(warps: int) -> gl.DistributedLinearLayout:
    """Int8 rows as they are stored: a thread has 16 neighbouring bytes of rows g and g + 8."""
    return gl.DistributedLinearLayout(
        reg_bases=[[0, 1], [0, 2], [0, 4], [0, 8], [8, 0]],
        lane_bases=[[0, 16], [0, 32], [1, 0], [2, 0], [4, 0]],
        warp_bases=[[row, 0] for row in (16, 32, 64) if row < 16 * warps],
        block_bases=[],
        shape=[16 * warps, 64],
    )


@functools.cache
def matrix(device: torch.device, from_memory: bool) -> Tensor:
    """The rotation, shuffled so that no value has to change threads before or after it.

    Its columns come in the order that leaves each thread 16 neighbouring channels. With `from_memory`, its
    rows come in the order in which a thread that loads 16 bytes at a time holds its channels.
    """
    with torch.inference_mode(False):
        shuffled = hadamard(torch.device("cpu"), torch.float16).view(64, 4, 8, 2).transpose(1, 2)
        if from_memory:
            shuffled = shuffled.reshape(2, 4, 4, 2, 64).transpose(1, 2)
        return shuffled.reshape(64, 64).to(device)


@gluon.jit
def load_matrix(pointer: gl.tensor) -> gl.shared_memory_descriptor:
    layout: gl.constexpr = by_rows(64, gl.num_warps())
    values = gl.load(pointer + rows_of(64, layout) * 64 + columns_of(64, layout))
    shared = gl.allocate_shared_memory(gl.float16, [64, 64], swizzled(64), values)
    fence_async_shared()
    return shared


@gluon.jit
def rotate(x: gl.tensor, shared: gl.shared_memory_descriptor) -> gl.tensor:
    """x [16 per warp, 64] times the matrix. It stays fp16, so that later instructions take two values each;
    the error is at most a sixteenth of a quantization step."""
    x = gl.convert_layout(x, left_operand(64, gl.num_warps()), True)
    zeros = gl.zeros(x.shape, gl.float16, acc_layout(64, 16, gl.num_warps()))
    return finished((warpgroup_mma(x, shared, zeros, use_acc=False, is_async=True),))[0]


@gluon.jit
def _larger(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    """The larger magnitude, with any sign."""
    return gl.inline_asm_elementwise(
        "max.xorsign.abs.f16x2 $0, $1, $2;", "=r,r,r", [a, b], gl.float16, True, 2
    )


@gluon.jit
def magnitudes(rotated: gl.tuple) -> gl.tensor:
    """fp32 [rows, 8] whose maximum in each row is the largest magnitude of that row in all of `rotated`."""
    largest = rotated[0]
    for i in gl.static_range(1, len(rotated)):
        largest = _larger(largest, rotated[i])
    for _ in gl.static_range(3):
        left, right = halves(largest)
        largest = _larger(left, right)
    return gl.abs(largest.to(gl.float32))


@gluon.jit
def steps_per_unit(peak: gl.tensor) -> gl.tensor:
    """The fp16 factor that scales `peak` to 127. The scale to store is its exact inverse."""
    return (127.0 / gl.maximum(peak, 0.002)).to(gl.float16)


@gluon.jit
def to_stored(rotated: gl.tensor, factor: gl.tensor) -> gl.tensor:
    """Round `rotated * factor` to int8, with the channels back in their order."""
    ROWS: gl.constexpr = rotated.shape[0]
    # Between 1024 and 2048 fp16 holds just the integers, and the low byte of 1536 + n is n.
    values = gl.fma(rotated, factor, gl.full_like(rotated, 1536.0))
    values = gl.reshape(gl.permute(gl.reshape(values, (ROWS, 8, 4, 2)), (0, 2, 1, 3)), (ROWS, 64))
    values = gl.convert_layout(values, stored(gl.num_warps()), True)
    return gl.inline_asm_elementwise("prmt.b32 $0, $1, $2, 0x6420;", "=r,r,r", [values], gl.int8, True, 4)
