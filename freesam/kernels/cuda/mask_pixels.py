"""What the mask kernels share: a pixel's value, and which pixels need none.

The kernels must agree on every pixel, so they are compiled without contraction and each fma is written out.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from freesam.kernels.cuda.launch import launch
from freesam.kernels.cuda.tiles import Tile
from freesam.kernels.mask_frame import Frame, require_three_taps

# Size arguments. Triton must not specialize on them, or new sizes would recompile.
SIZES = ["inner_h", "inner_w", "H", "W"]


def launch_on(
    kernel: Any, count: int, tile: Tile, logits: Tensor, frame: Frame, *more: Any, **fixed: Any
) -> None:
    """Run `count` programs for each mask."""
    frame = frame.for_logits(logits)
    require_three_taps(logits, frame)
    masks, h, w = logits.shape
    sizes = map(int, (*frame.input_size, *frame.size))
    fixed |= {"LOW_H": h, "LOW_W": w, "SIDE": frame.side, "ROWS": tile.m, "COLUMNS": tile.n}
    dense = logits.float().contiguous()
    launch(kernel, (masks * int(count),), tile, dense, *sizes, *more, **fixed, enable_fp_fusion=False)


@triton.jit
def axis_of(inner: tl.tensor, outer: tl.tensor, SIDE: tl.constexpr) -> tl.tuple:
    """The last index before and after the second interpolation, and its step."""
    inner = tl.minimum(inner, SIDE)
    return inner - 1, outer - 1, tl.div_rn(inner.to(tl.float32), outer.to(tl.float32))


@triton.jit
def taps(pixel: tl.tensor, axis: tl.tuple, LOW: tl.constexpr, SIDE: tl.constexpr) -> tl.tuple:
    """The first of the three logits that a pixel mixes along an axis, and their weights."""
    last_inner, last, step = axis
    middle = tl.maximum(tl.fma(tl.minimum(pixel, last).to(tl.float32) + 0.5, step, -0.5), 0.0)
    before = tl.minimum(middle.to(tl.int32), last_inner)
    after = tl.minimum(before + 1, last_inner)
    frac = middle - before.to(tl.float32)
    a = tl.minimum(tl.maximum(tl.fma(before.to(tl.float32) + 0.5, LOW / SIDE, -0.5), 0.0), LOW - 1.0)
    b = tl.minimum(tl.maximum(tl.fma(after.to(tl.float32) + 0.5, LOW / SIDE, -0.5), 0.0), LOW - 1.0)
    first = tl.minimum(a.to(tl.int32), LOW - 3)
    a, b = a - first.to(tl.float32), b - first.to(tl.float32)  # both from 0 to 2
    near = tl.fma(frac, tl.maximum(1 - b, 0.0), (1 - frac) * tl.maximum(1 - a, 0.0))
    centre = tl.fma(frac, 1 - tl.abs(b - 1), (1 - frac) * (1 - tl.abs(a - 1)))
    far = tl.fma(frac, tl.maximum(b - 1, 0.0), (1 - frac) * tl.maximum(a - 1, 0.0))
    return first, near, centre, far


@triton.jit
def pixels(logits: tl.tensor, down: tl.tuple, across: tl.tuple, LOW_W: tl.constexpr) -> tl.tensor:
    """One mask's values at the `taps` of rows [R, 1] and columns [1, C]."""
    offset = down[0] * LOW_W + across[0]
    # Loaded flat, so that a warp reads along a row. In two dimensions, Triton 3.6 lays it down a column.
    corner = logits + offset.reshape(offset.shape[0] * offset.shape[1])
    total = tl.full(offset.shape, 0, tl.float32)
    for i in tl.static_range(3):
        line = tl.full(offset.shape, 0, tl.float32)
        for j in tl.static_range(3):
            line = tl.fma(tl.load(corner + (i * LOW_W + j)).reshape(offset.shape), across[j + 1], line)
        total = tl.fma(line, down[i + 1], total)
    return total


@triton.jit
def survey(
    logits: tl.tensor,
    across: tl.tuple,
    last_row: tl.tensor,
    under: float,
    over: float,
    LOW_W: tl.constexpr,
    SPAN: tl.constexpr,
) -> tl.tuple:
    """Which rows of logits under a strip of columns have a value that is not more than `over`, and which one
    that is not less than `under`. A lane reads every fourth column of every G-th row, into a bit per row."""
    G: tl.constexpr = max(8, SPAN // 32)
    lane = tl.arange(0, 4 * G)
    start, last = tl.min(across[0]), tl.max(across[0]) + 2
    may_be_off, may_be_on = tl.zeros_like(lane), tl.zeros_like(lane)
    while start <= last:
        column = logits + tl.minimum(start + lane % 4, last)
        for bit in tl.range(0, (SPAN + G - 1) // G, loop_unroll_factor=8):
            value = tl.load(column + tl.minimum(G * bit + lane // 4, last_row) * LOW_W)
            # Infinity times a weight of 0 is NaN: only finite logits are sure to give a pixel over the bound.
            may_be_off |= tl.where((value > over) & (value < 3e38), 0, 1) << bit
            may_be_on |= tl.where(value < under, 0, 1) << bit
        start += 4
    return may_be_off, may_be_on


@triton.jit
def any_set(bits: tl.tensor) -> tl.tensor:
    return tl.max((bits != 0).to(tl.int32))


@triton.jit
def kind_under(
    surveyed: tl.tuple,
    y: tl.tensor,
    ROWS: tl.constexpr,
    axis: tl.tuple,
    LOW: tl.constexpr,
    SIDE: tl.constexpr,
) -> tl.tensor:
    """Whether ROWS rows of pixels from `y` on are surely all off (1), surely all on (2), or neither (3)."""
    first, last = taps(y, axis, LOW, SIDE)[0], taps(y + ROWS - 1, axis, LOW, SIDE)[0] + 2
    G: tl.constexpr = surveyed[0].shape[0] // 4
    before = G - 1 - tl.arange(0, 4 * G) // 4
    one = tl.full((), 1, tl.int64)
    rows = ((one << (last + 1 + before) // G) - (one << (first + before) // G)).to(tl.int32)
    return any_set(surveyed[0] & rows) | any_set(surveyed[1] & rows) << 1
