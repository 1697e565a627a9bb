"""Folding a projection of the image tokens into the prompt tokens."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from freesam.kernels.cuda.decoder.split import split
from freesam.kernels.cuda.launch import launch
from freesam.kernels.cuda.tiles import Tile

_TILE = Tile(8, 0, 0, 4, 1)


@triton.jit(do_not_specialize=["T"])
def fold_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    shifts: tl.tensor,
    scale: float,
    T: int,
    DOWN: tl.constexpr,
    ACROSS: tl.constexpr,
    C: tl.constexpr,
    HEADS: tl.constexpr,
    D: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    tokens, head = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1)
    columns = tl.arange(0, C)[None, :]
    acc, shift = tl.zeros((ROWS, C), tl.float32), tl.zeros((ROWS,), tl.float32)
    for i in tl.static_range(D):
        channel = head * D + i
        factors = tl.load(x + tokens * HEADS * D + channel) * scale
        acc += factors[:, None] * tl.load(weight + channel * DOWN + columns * ACROSS)
        shift += factors * tl.load(bias + channel)
    prompt, row = tokens // T, head * T + tokens % T
    high, low = split(acc)
    pointers = out + (2 * prompt * HEADS * T + row)[:, None] * C + columns
    tl.store(pointers, high)
    tl.store(pointers + HEADS * T * C, low)
    tl.store(shifts + prompt * HEADS * T + row, shift)


def fold(x: Tensor, weight: Tensor, bias: Tensor, heads: int, scale: float) -> tuple[Tensor, Tensor]:
    """Each head's part of `scale * x` [B, T, I] times its rows of weight [I, C], split, as
    [B, 2, heads * T, C], and times its part of bias [I], as [B, heads * T]."""
    (batch, count, inner), width = x.shape, weight.shape[1]
    out = x.new_empty((batch, 2, heads * count, width), dtype=torch.float16)
    shifts = x.new_empty((batch, heads * count))
    launch(
        fold_kernel,
        (batch * count // _TILE.m, heads),
        _TILE,
        *(x, weight, bias, out, shifts, scale, count),
        DOWN=weight.stride(0),
        ACROSS=weight.stride(1),
        C=width,
        HEADS=heads,
        D=inner // heads,
        ROWS=_TILE.m,
    )
    return out, shifts
