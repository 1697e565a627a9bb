"""Finding small regions without the host. Each pixel floods its own neighbourhood, whose rows are bit masks:
a region of more than n pixels has more than n of them within n steps of any one."""

import triton
import triton.language as tl
from torch import Tensor

from freesam.kernels.cuda.launch import launch
from freesam.kernels.cuda.tiles import Tile
from freesam.kernels.reference import regions as reference

_TILE = Tile(128, 0, 0, 4, 1)
_MOST = 15  # pixels: a row of the neighbourhood must fit in 31 bits


@triton.jit
def _bits_set(x: tl.tensor) -> tl.tensor:
    x -= x >> 1 & 0x55555555
    x = (x & 0x33333333) + (x >> 2 & 0x33333333)
    return (x + (x >> 4) & 0x0F0F0F0F) * 0x01010101 >> 24


@triton.jit
def small_regions_kernel(
    masks: tl.tensor,
    out: tl.tensor,
    H: tl.constexpr,
    W: tl.constexpr,
    MOST: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    ROWS: tl.constexpr = 2 * MOST + 1
    pixel = tl.program_id(0) % tl.cdiv(H * W, BLOCK) * BLOCK + tl.arange(0, BLOCK)
    place = (tl.program_id(0) // tl.cdiv(H * W, BLOCK)).to(tl.int64) * (H * W) + pixel
    nothing = tl.zeros((BLOCK,), tl.int32)
    allowed = (nothing,) * ROWS
    for right in range(-MOST, MOST + 1):
        inside, grown = (pixel % W + right >= 0) & (pixel % W + right < W), ()
        for i in tl.static_range(ROWS):
            y = pixel // W + (i - MOST)
            bit = tl.load(masks + place + (i - MOST) * W + right, inside & (y >= 0) & (y < H), False)
            grown += (allowed[i] << 1 | bit.to(tl.int32),)
        allowed = grown
    reached = (nothing,) * MOST + (allowed[MOST] & 1 << MOST,) + (nothing,) * MOST
    for _ in range(MOST):
        padded, grown = (nothing,) + reached + (nothing,), ()
        for i in tl.static_range(ROWS):
            near = padded[i] | padded[i + 1] | padded[i + 2]
            grown += ((near | near << 1 | near >> 1) & allowed[i],)
        reached = grown
    area = nothing
    for i in tl.static_range(ROWS):
        area += _bits_set(reached[i])
    tl.store(out + place, (area > 0) & (area <= MOST), pixel < H * W)


def small_regions(masks: Tensor, most: float) -> Tensor:
    if not 1 <= most < _MOST + 1:
        return reference.small_regions(masks, most)
    (height, width), out = masks.shape[-2:], masks.new_empty(masks.shape)
    grid = (masks.shape[:-2].numel() * triton.cdiv(height * width, _TILE.m),)
    launch(
        small_regions_kernel,
        grid,
        _TILE,
        masks.contiguous(),
        out,
        H=height,
        W=width,
        MOST=int(most),
        BLOCK=_TILE.m,
    )
    return out
