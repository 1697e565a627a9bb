"""The Hadamard rotation on the tensor cores, and the rounding to int8 that follows it."""

import functools

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma

from freesam.kernels.cuda.hopper.common import (
    by_rows,
    columns_of,
    finished,
    left_operand,
    rows_of,
    sums,
    swizzled,
)
from freesam.kernels.cuda.numerics import ROUNDER
from freesam.kernels.reference.quantize import hadamard

# Rows as they are stored: a thread has 16 neighbouring bytes of rows g and g + 8.
STORED = gl.constexpr(
    gl.DistributedLinearLayout(
        reg_bases=[[0, 1], [0, 2], [0, 4], [0, 8], [8, 0]],
        lane_bases=[[0, 16], [0, 32], [1, 0], [2, 0], [4, 0]],
        warp_bases=[[16, 0], [32, 0]],
        block_bases=[],
        shape=[64, 64],
    )
)


@functools.cache
def matrix(device: torch.device, from_memory: bool) -> Tensor:
    """The rotation, shuffled so that no value has to change threads before or after it.

    Its columns come in the order that leaves each thread 16 neighbouring channels. With `from_memory`, its
    rows come in the order in which a thread that loads 16 bytes at a time holds its channels.
    """
    with torch.inference_mode(False):
        shuffled = hadamard(device, torch.float16).view(64, 4, 8, 2).transpose(1, 2)
        if from_memory:
            shuffled = shuffled.reshape(2, 4, 4, 2, 64).transpose(1, 2)
        return shuffled.reshape(64, 64)


@gluon.jit
def load_matrix(pointer: gl.tensor) -> gl.shared_memory_descriptor:
    values = gl.load(pointer + rows_of(64, by_rows(64)) * 64 + columns_of(64, by_rows(64)))
    shared = gl.allocate_shared_memory(gl.float16, [64, 64], swizzled(64), values)
    fence_async_shared()
    return shared


@gluon.jit
def rotate(x: gl.tensor, shared: gl.shared_memory_descriptor) -> gl.tensor:
    """The fp32 product of fp16 x [64, 64] and the matrix."""
    x = gl.convert_layout(x, left_operand(64), True)
    zeros = gl.zeros((64, 64), gl.float32, sums(64))
    return finished((warpgroup_mma(x, shared, zeros, use_acc=False, is_async=True),))[0]


@gluon.jit
def to_stored(rotated: gl.tensor, inverse: gl.tensor) -> gl.tensor:
    """Round `rotated * inverse` to int8, with the channels back in their order."""
    values = (rotated * inverse + ROUNDER).to(gl.int32, bitcast=True)
    values = gl.reshape(gl.permute(gl.reshape(values, (64, 8, 4, 2)), (0, 2, 1, 3)), (64, 64))
    return gl.inline_asm_elementwise(
        "{ .reg .b32 a, b; prmt.b32 a, $1, $2, 0x40; prmt.b32 b, $3, $4, 0x40; prmt.b32 $0, a, b, 0x5410; }",
        "=r,r,r,r,r",
        [gl.convert_layout(values, STORED, True)],
        dtype=gl.int8,
        is_pure=True,
        pack=4,
    )
