"""The neck's convolutions, each with its LayerNorm as the epilogue."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from freesam.kernels.cuda.launch import launch, tile_for
from freesam.kernels.operands import Norm


@triton.jit
def conv_norm_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    norm_weight: tl.tensor,
    norm_bias: tl.tensor,
    out: tl.tensor,
    eps: float,
    H: tl.constexpr,
    W: tl.constexpr,
    C: tl.constexpr,
    N: tl.constexpr,
    SIZE: tl.constexpr,
    LAST: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    image = tl.program_id(1).to(tl.int64) * (H * W)
    pixel = tl.program_id(0) * BM + tl.arange(0, BM)[:, None]
    channel = tl.arange(0, BN)[None, :]
    STEPS: tl.constexpr = (C + BK - 1) // BK
    total = tl.zeros((BM, BN), tl.float32)
    for step in range(SIZE * SIZE * STEPS):
        tap = step // STEPS
        depth = step % STEPS * BK + tl.arange(0, BK)
        row = pixel // W + tap // SIZE - SIZE // 2
        column = pixel % W + tap % SIZE - SIZE // 2
        inside = (row >= 0) & (row < H) & (column >= 0) & (column < W) & (depth[None, :] < C)
        left = tl.load(x + (image + row * W + column) * C + depth[None, :], inside, 0.0)
        taps = weight + (channel * SIZE * SIZE + tap) * C + depth[:, None]
        right = tl.load(taps, (channel < N) & (depth[:, None] < C), 0.0)
        total = tl.dot(left, right, total, input_precision="ieee")
    centred = tl.where(channel < N, total - tl.sum(total, 1)[:, None] / N, 0.0)
    y = centred * tl.rsqrt(tl.sum(centred * centred, 1) / N + eps)[:, None]
    y = y * tl.load(norm_weight + channel, channel < N) + tl.load(norm_bias + channel, channel < N)
    place = channel * (H * W) + pixel if LAST else pixel * N + channel
    tl.store(out + image * N + place, y, (pixel < H * W) & (channel < N))


def conv_norm(x: Tensor, weight: Tensor, norm: Norm, *, last: bool = False) -> Tensor:
    batch, height, width, channels = x.shape
    outputs = len(weight)
    if last:
        out = x.new_empty((batch, outputs, height, width), dtype=torch.float32)
    else:
        out = x.new_empty((batch, height, width, outputs))
    tile = tile_for("neck", x.device)
    launch(
        conv_norm_kernel,
        (triton.cdiv(height * width, tile.m), batch),
        tile,
        *(x.contiguous(), weight.to(x.dtype).contiguous(), norm.weight, norm.bias, out, norm.eps),
        H=height,
        W=width,
        C=channels,
        N=outputs,
        SIZE=weight.shape[1],
        LAST=last,
        BM=tile.m,
        BN=max(16, triton.next_power_of_2(outputs)),
        BK=tile.k * 2 // x.element_size(),
    )
    return out
