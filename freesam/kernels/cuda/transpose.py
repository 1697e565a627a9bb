"""A tiled transposition: torch's strided copy reads a word at a time."""

import triton
import triton.language as tl
from torch import Tensor

from freesam.kernels.cuda.launch import launch
from freesam.kernels.cuda.tiles import Tile

_TILE = Tile(64, 64, 0, 4, 1)


@triton.jit
def transpose_kernel(
    x: tl.tensor, out: tl.tensor, strides: tl.tuple, heads: int, T: int, D: tl.constexpr, SIDE: tl.constexpr
) -> None:
    pair = (tl.program_id(0) // tl.cdiv(T, SIDE)).to(tl.int64)
    row = (tl.program_id(0) % tl.cdiv(T, SIDE) * SIDE + tl.arange(0, SIDE)).to(tl.int64)[:, None]
    column = (tl.program_id(1) * SIDE + tl.arange(0, SIDE)).to(tl.int64)[None, :]
    x += pair // heads * strides[0] + pair % heads * strides[1]
    values = tl.load(x + row * strides[2] + column * strides[3], (row < T) & (column < D), 0.0)
    pitch = tl.cdiv(T, 16) * 16
    tl.store(out + (pair * D + column) * pitch + row, values, (row < pitch) & (column < D))


def transposed(x: Tensor) -> Tensor:
    """[B, heads, T, D] to a contiguous [B, heads, D, T], with zeros up to a multiple of 16 in T."""
    batch, heads, t, size = x.shape
    out = x.new_empty((batch, heads, size, triton.cdiv(t, 16) * 16))
    grid = batch * heads * triton.cdiv(t, _TILE.m), triton.cdiv(size, _TILE.m)
    launch(transpose_kernel, grid, _TILE, x, out, x.stride(), heads, t, D=size, SIDE=_TILE.m)
    return out
