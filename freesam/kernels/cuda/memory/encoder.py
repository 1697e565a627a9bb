"""The memory encoder's convolutions that are too narrow for the tensor cores."""

import triton
import triton.language as tl
from torch import Tensor

from freesam.kernels.cuda.launch import follow_previous_kernel, launch_early
from freesam.kernels.cuda.numerics import gelu
from freesam.kernels.cuda.tiles import Tile
from freesam.kernels.operands import Norm

_STEM_TILE = Tile(256, 0, 0, 4, 1)
_DEPTHWISE_TILE = Tile(32, 64, 0, 4, 1)  # pixels and channels


@triton.jit
def _neighbours(at: tl.tensor, LOW: tl.constexpr, SIDE: tl.constexpr) -> tl.tuple:
    """The two logits along one axis that an enlarged pixel lies between, and the second one's weight."""
    place = tl.minimum(tl.maximum((at + 0.5) * (LOW / SIDE) - 0.5, 0.0), LOW - 1)
    before = place.to(tl.int32)
    return before, tl.minimum(before + 1, LOW - 1), place - before


@triton.jit(do_not_specialize=["binary"])
def mask_stem_kernel(
    logits: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    norm: tl.tuple,
    out: tl.tensor,
    binary: int,
    LOW: tl.constexpr,
    SIDE: tl.constexpr,
    N: tl.constexpr,
    BM: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """The enlarged mask is never stored."""
    follow_previous_kernel(EARLY)
    HALF: tl.constexpr = SIDE // 2
    item, pixel = tl.program_id(1).to(tl.int64), tl.program_id(0) * BM + tl.arange(0, BM)
    logits += item * (LOW * LOW)
    channel = tl.arange(0, N)[None, :]
    total = tl.zeros((BM, N), tl.float32) + tl.load(bias + channel)
    for i in range(3):
        y = pixel // HALF * 2 - 1 + i
        top, bottom, down = _neighbours(y, LOW, SIDE)
        for j in tl.static_range(3):
            x = pixel % HALF * 2 - 1 + j
            left, right, across = _neighbours(x, LOW, SIDE)
            upper = (
                tl.load(logits + top * LOW + left) * (1 - across)
                + tl.load(logits + top * LOW + right) * across
            )
            lower = tl.load(logits + bottom * LOW + left) * (1 - across)
            lower += tl.load(logits + bottom * LOW + right) * across
            logit = upper * (1 - down) + lower * down
            inside = tl.where(binary != 0, (logit > 0).to(tl.float32), tl.sigmoid(tl.maximum(logit, -80.0)))
            mask = tl.where((y >= 0) & (x >= 0), 20 * inside - 10, 0.0)
            total += mask[:, None] * tl.load(weight + channel * 9 + 3 * i + j).to(tl.float32)
    total -= tl.sum(total, 1, keep_dims=True) / N
    total *= tl.rsqrt(tl.sum(total * total, 1, keep_dims=True) / N + norm[2])
    result = gelu(
        total * tl.load(norm[0] + channel) + tl.load(norm[1] + channel), out.dtype.element_ty == tl.float32
    )
    tl.store(
        out + (item * (HALF * HALF) + pixel[:, None]) * N + channel, result, pixel[:, None] < HALF * HALF
    )


def mask_stem(
    logits: Tensor, side: int, weight: Tensor, bias: Tensor, norm: Norm, *, binary: bool = False
) -> Tensor:
    out = weight.new_empty((len(logits), side // 2, side // 2, len(weight)))
    launch_early(
        mask_stem_kernel,
        (triton.cdiv((side // 2) ** 2, _STEM_TILE.m), len(logits)),
        _STEM_TILE,
        *(logits.contiguous(), weight, bias, tuple(norm), out, int(binary)),
        LOW=logits.shape[2],
        SIDE=side,
        N=len(weight),
        BM=_STEM_TILE.m,
    )
    return out


@triton.jit
def depthwise_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    H: tl.constexpr,
    W: tl.constexpr,
    C: tl.constexpr,
    SIZE: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    follow_previous_kernel(EARLY)
    pixel = tl.program_id(0) * BM + tl.arange(0, BM)[:, None]
    channel = tl.program_id(1) * BN + tl.arange(0, BN)[None, :]
    place = (tl.program_id(2).to(tl.int64) * (H * W) + pixel) * C + channel
    total = tl.zeros((BM, BN), tl.float32) + tl.load(bias + channel)
    for i in range(SIZE):
        row = pixel // W + i - SIZE // 2
        for j in tl.static_range(SIZE):
            column = pixel % W + j - SIZE // 2
            inside = (row >= 0) & (row < H) & (column >= 0) & (column < W)
            values = tl.load(x + place + ((i - SIZE // 2) * W + j - SIZE // 2) * C, inside, 0.0)
            total += values * tl.load(weight + (i * SIZE + j) * C + channel)
    tl.store(out + place, total, pixel < H * W)


def depthwise(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    (batch, height, width, channels), out, tile = x.shape, x.new_empty(x.shape), _DEPTHWISE_TILE
    launch_early(
        depthwise_kernel,
        (triton.cdiv(height * width, tile.m), channels // tile.n, batch),
        tile,
        *(x.contiguous(), weight, bias, out),
        H=height,
        W=width,
        C=channels,
        SIZE=len(weight),
        BM=tile.m,
        BN=tile.n,
    )
    return out
