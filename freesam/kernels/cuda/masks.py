"""From low-resolution logits to masks and their measures, with both interpolations in one filter."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from freesam.kernels.cuda.mask_edges import STRIP, edges
from freesam.kernels.cuda.mask_pixels import (
    SIZES,
    any_set,
    axis_of,
    kind_under,
    launch_on,
    pixels,
    survey,
    taps,
)
from freesam.kernels.cuda.tiles import Tile
from freesam.kernels.mask_frame import Frame, sure_bounds

__all__ = ["edges", "enlarge", "measure"]

_TILE = Tile(8, 128, 0, 2, 1)


@triton.jit(do_not_specialize=SIZES)
def enlarge_kernel(
    logits: tl.tensor,
    inner_h: int,
    inner_w: int,
    H: int,
    W: int,
    out: tl.tensor,
    threshold: float,
    BINARY: tl.constexpr,
    LOW_H: tl.constexpr,
    LOW_W: tl.constexpr,
    SIDE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    strips, bands = tl.cdiv(W, COLUMNS), tl.cdiv(H, ROWS)
    band = tl.program_id(0) // strips
    mask = (band // bands).to(tl.int64)
    y = band % bands * ROWS + tl.arange(0, ROWS)[:, None]
    x = tl.program_id(0) % strips * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    down = taps(y, axis_of(inner_h, H, SIDE), LOW_H, SIDE)
    across = taps(x, axis_of(inner_w, W, SIDE), LOW_W, SIDE)
    values = pixels(logits + mask * (LOW_H * LOW_W), down, across, LOW_W)
    target, inside = out + (mask * H + y) * W + x, (y < H) & (x < W)
    if BINARY:
        tl.store(target, values > threshold, inside)
    else:
        tl.store(target, values, inside)


def enlarge(logits: Tensor, frame: Frame, threshold: float | None) -> Tensor:
    height, width = frame.size
    binary = threshold is not None
    out = logits.new_empty((logits.shape[0], height, width), dtype=torch.bool if binary else torch.float32)
    count = -(-height // _TILE.m) * -(-width // _TILE.n)
    launch_on(enlarge_kernel, count, _TILE, logits, frame, out, float(threshold or 0), BINARY=binary)
    return out


@triton.jit(do_not_specialize=SIZES)
def measure_kernel(
    logits: tl.tensor,
    inner_h: int,
    inner_w: int,
    H: int,
    W: int,
    out: tl.tensor,
    wanted: tl.tensor | None,
    high: float,
    threshold: float,
    low: float,
    under: float,
    over: float,
    SPAN: tl.constexpr,
    LOW_H: tl.constexpr,
    LOW_W: tl.constexpr,
    SIDE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Walks down a strip of columns. X0 and Y0 are left as W - X0 and H - Y0, so that `out` starts at 0."""
    strips = tl.cdiv(W, COLUMNS)
    mask = (tl.program_id(0) // strips).to(tl.int64)
    if wanted is not None:  # noqa: SIM102 (this test is made at compile time)
        if not tl.load(wanted + mask):
            return
    x = tl.program_id(0) % strips * COLUMNS + tl.arange(0, COLUMNS)
    logits += mask * (LOW_H * LOW_W)
    vertical = axis_of(inner_h, H, SIDE)
    across = taps(x[None, :], axis_of(inner_w, W, SIDE), LOW_W, SIDE)
    surveyed = survey(logits, across, taps(H, vertical, LOW_H, SIDE)[0] + 2, under, over, LOW_W, SPAN)
    if any_set(surveyed[1]):
        zeros = tl.zeros((COLUMNS,), tl.int32)
        inner, area, outer, top, bottom = zeros, zeros, zeros, zeros, zeros
        for start in range(0, H, ROWS):
            kind = kind_under(surveyed, tl.cast(start, tl.int32), ROWS, vertical, LOW_H, SIDE)
            if kind == 2:
                rows = tl.minimum(H - start, ROWS)
                inner, area, outer = inner + rows, area + rows, outer + rows
                top, bottom = tl.maximum(top, H - start), tl.maximum(bottom, start + rows - 1)
            elif kind == 3:
                y = start + tl.arange(0, ROWS)[:, None]
                values = pixels(logits, taps(y, vertical, LOW_H, SIDE), across, LOW_W)
                on = (values > threshold) & (y < H)
                inner += tl.sum(((values > high) & (y < H)).to(tl.int32), 0)
                area += tl.sum(on.to(tl.int32), 0)
                outer += tl.sum(((values > low) & (y < H)).to(tl.int32), 0)
                top = tl.maximum(top, tl.max(tl.where(on, H - y, 0), 0))
                bottom = tl.maximum(bottom, tl.max(tl.where(on, y, 0), 0))
        out += mask * 7
        areas = inner, area, outer
        for i in tl.static_range(3):
            tl.atomic_add(out + i, tl.sum(tl.where(x < W, areas[i], 0).to(tl.int64)), sem="relaxed")
        sides = W - x, top, x, bottom
        for i in tl.static_range(4):
            side = tl.max(tl.where((x < W) & (area > 0), sides[i], 0))
            tl.atomic_max(out + 3 + i, side.to(tl.int64), sem="relaxed")


def measure(
    logits: Tensor, frame: Frame, threshold: float, offset: float, wanted: Tensor | None = None
) -> Tensor:
    height, width = frame.size
    out = logits.new_zeros((logits.shape[0], 7), dtype=torch.int64)
    levels = float(threshold + offset), float(threshold), float(threshold - offset)
    bounds = sure_bounds(min(levels), max(levels))
    span = triton.next_power_of_2(logits.shape[1])
    strips = -(-width // STRIP.n)
    launch_on(measure_kernel, strips, STRIP, logits, frame, out, wanted, *levels, *bounds, SPAN=span)
    out[:, 3].neg_().remainder_(width)
    out[:, 4].neg_().remainder_(height)
    return out
