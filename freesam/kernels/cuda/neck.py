"""A convolution with its LayerNorm as the epilogue: SAM's neck, and SAM 2's mask downsampler."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from freesam.kernels.cuda.launch import launch, tile_for
from freesam.kernels.cuda.numerics import gelu
from freesam.kernels.cuda.tiles import Tile
from freesam.kernels.operands import Norm

_FEW_CHANNELS = Tile(128, 0, 16, 4, 3)


@triton.jit
def conv_norm_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    norm_weight: tl.tensor,
    norm_bias: tl.tensor,
    out: tl.tensor,
    eps: float,
    H: tl.constexpr,
    W: tl.constexpr,
    C: tl.constexpr,
    N: tl.constexpr,
    SIZE: tl.constexpr,
    STRIDE: tl.constexpr,
    GELU: tl.constexpr,
    LAST: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    ACROSS: tl.constexpr = W // STRIDE
    PIXELS: tl.constexpr = H // STRIDE * ACROSS
    image = tl.program_id(1).to(tl.int64)
    pixel = tl.program_id(0) * BM + tl.arange(0, BM)[:, None]
    channel = tl.arange(0, BN)[None, :]
    STEPS: tl.constexpr = (C + BK - 1) // BK
    total = tl.zeros((BM, BN), tl.float32)
    for step in range(SIZE * SIZE * STEPS):
        tap = step // STEPS
        depth = step % STEPS * BK + tl.arange(0, BK)
        row = pixel // ACROSS * STRIDE + tap // SIZE - SIZE // 2
        column = pixel % ACROSS * STRIDE + tap % SIZE - SIZE // 2
        inside = (row >= 0) & (row < H) & (column >= 0) & (column < W) & (depth[None, :] < C)
        left = tl.load(x + (image * (H * W) + row * W + column) * C + depth[None, :], inside, 0.0)
        taps = weight + (channel * SIZE * SIZE + tap) * C + depth[:, None]
        right = tl.load(taps, (channel < N) & (depth[:, None] < C), 0.0)
        total = tl.dot(left, right, total, input_precision="ieee")
    if bias is not None:
        total += tl.load(bias + channel, channel < N, 0.0)
    centred = tl.where(channel < N, total - tl.sum(total, 1)[:, None] / N, 0.0)
    y = centred * tl.rsqrt(tl.sum(centred * centred, 1) / N + eps)[:, None]
    y = y * tl.load(norm_weight + channel, channel < N) + tl.load(norm_bias + channel, channel < N)
    if GELU:
        y = gelu(y, x.dtype.element_ty == tl.float32)
    place = channel * PIXELS + pixel if LAST else pixel * N + channel
    tl.store(out + image * (PIXELS * N) + place, y, (pixel < PIXELS) & (channel < N))


def conv_norm(
    x: Tensor,
    weight: Tensor,
    norm: Norm,
    *,
    bias: Tensor | None = None,
    stride: int = 1,
    gelu: bool = False,
    last: bool = False,
) -> Tensor:
    batch, height, width, channels = x.shape
    outputs, grid = len(weight), (height // stride, width // stride)
    if last:
        out = x.new_empty((batch, outputs, *grid), dtype=torch.float32)
    else:
        out = x.new_empty((batch, *grid, outputs))
    tile = _FEW_CHANNELS if channels <= 16 and outputs <= 64 else tile_for("neck", x.device)
    launch(
        conv_norm_kernel,
        (triton.cdiv(grid[0] * grid[1], tile.m), batch),
        tile,
        *(x.contiguous(), weight.to(x.dtype).contiguous(), bias, norm.weight, norm.bias, out, norm.eps),
        H=height,
        W=width,
        C=channels,
        N=outputs,
        SIZE=weight.shape[1],
        STRIDE=stride,
        GELU=gelu,
        LAST=last,
        BM=tile.m,
        BN=max(16, triton.next_power_of_2(outputs)),
        BK=max(16, tile.k * 2 // x.element_size()),
    )
    return out
