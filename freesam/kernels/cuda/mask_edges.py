"""Where masks' runs begin and end, from low-resolution logits: in one pass and in any order."""

import torch
import triton
import triton.language as tl
from torch import Tensor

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
from freesam.kernels.mask_frame import Frame, Place, sure_bounds
from freesam.masks.edges import MASK_BIT, header_size

# One warp with a lane for each column: sums down a column stay within a thread.
STRIP = Tile(16, 32, 0, 1, 1)
_MASK_BIT = tl.constexpr(MASK_BIT)


@triton.jit(do_not_specialize=[*SIZES, "top", "left", "height", "header", "capacity"])
def edges_kernel(
    logits: tl.tensor,
    inner_h: int,
    inner_w: int,
    H: int,
    W: int,
    out: tl.tensor,
    top: int,
    left: int,
    height: int,
    header: int,
    capacity: tl.int64,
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
    """Walks down a strip of columns, and claims room for edges as it finds them. `out` starts at 0."""
    strips = tl.cdiv(W, COLUMNS)
    mask = (tl.program_id(0) // strips).to(tl.int64)
    x = tl.program_id(0) % strips * COLUMNS + tl.arange(0, COLUMNS)
    logits += mask * (LOW_H * LOW_W)
    vertical = axis_of(inner_h, H, SIDE)
    across = taps(x[None, :], axis_of(inner_w, W, SIDE), LOW_W, SIDE)
    surveyed = survey(logits, across, taps(H, vertical, LOW_H, SIDE)[0] + 2, under, over, LOW_W, SPAN)
    if any_set(surveyed[1]):
        origin = (mask << _MASK_BIT) + (x + left).to(tl.int64) * height + top
        row = tl.arange(0, ROWS)[:, None]
        zeros = tl.zeros((COLUMNS,), tl.int32)
        above, inner, outer = zeros, zeros, zeros
        for start in range(0, H + 1, ROWS):  # row H is empty, and ends the last runs
            kind = kind_under(surveyed, tl.cast(start, tl.int32), ROWS, vertical, LOW_H, SIDE)
            rows, bits = tl.minimum(H - start, ROWS), zeros  # a column's pixels are the bits of an integer
            if kind == 2:
                bits, inner, outer = zeros - 1, inner + rows, outer + rows
            elif kind == 3:
                values = pixels(logits, taps(start + row, vertical, LOW_H, SIDE), across, LOW_W)
                bits = tl.sum((values > threshold).to(tl.int32) << row, 0)
                inner += tl.sum(((values > high) & (row < rows)).to(tl.int32), 0)
                outer += tl.sum(((values > low) & (row < rows)).to(tl.int32), 0)
            bits = tl.where(x < W, bits & ((1 << rows) - 1), 0)
            changes = (bits ^ (bits << 1 | above)) & ((1 << ROWS) - 1)
            above = bits >> (ROWS - 1)
            if tl.max(changes) > 0:
                changed = changes[None, :] >> row & 1
                counts = tl.sum(changed, 0)
                first = tl.atomic_add(out, tl.sum(counts).to(tl.int64), sem="relaxed")
                slot = first + (tl.cumsum(counts, 0) - counts)[None, :] + (tl.cumsum(changed, 0) - 1)
                edge = origin[None, :] + (start + row)
                tl.store(out + header + slot, edge, (changed > 0) & (slot < capacity))
        areas = inner, outer
        for i in tl.static_range(2):
            area = tl.sum(tl.where(x < W, areas[i], 0).to(tl.int64))
            tl.atomic_add(out + 1 + 2 * mask + i, area, sem="relaxed")


def edges(
    logits: Tensor, frame: Frame, threshold: float, offset: float, place: Place, capacity: int | None = None
) -> Tensor:
    header, strips = header_size(len(logits)), -(-int(frame.size[1]) // STRIP.n)
    levels = float(threshold + offset), float(threshold), float(threshold - offset)
    bounds, span = sure_bounds(min(levels), max(levels)), triton.next_power_of_2(logits.shape[1])

    def walk(room: int) -> Tensor:
        out = logits.new_zeros(header + room, dtype=torch.int64)
        arguments = out, *map(int, place), header, room, *levels, *bounds
        launch_on(edges_kernel, strips, STRIP, logits, frame, *arguments, SPAN=span)
        return out

    if capacity is not None:
        return walk(capacity)
    out = walk(int(walk(0)[0]))
    out[header:] = out[header:].sort().values
    return out
