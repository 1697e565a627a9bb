"""Where masks' runs begin and end, from low-resolution logits: one pass counts, a second writes."""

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

# One warp with a lane for each column: sums down a column stay within a thread.
STRIP = Tile(16, 32, 0, 1, 1)


@triton.jit(do_not_specialize=[*SIZES, "top", "left", "height", "capacity"])
def edges_kernel(
    logits: tl.tensor,
    inner_h: int,
    inner_w: int,
    H: int,
    W: int,
    columns: tl.tensor,
    out: tl.tensor,
    top: int,
    left: int,
    height: int,
    capacity: tl.int64,
    threshold: float,
    under: float,
    over: float,
    WRITE: tl.constexpr,
    SPAN: tl.constexpr,
    LOW_H: tl.constexpr,
    LOW_W: tl.constexpr,
    SIDE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Walks down a strip of columns. `columns` [1 + M W] starts at 0 and gets each one's number of edges,
    from index 1 on. To WRITE, it holds the running sum of those."""
    strips = tl.cdiv(W, COLUMNS)
    mask = (tl.program_id(0) // strips).to(tl.int64)
    x = tl.program_id(0) % strips * COLUMNS + tl.arange(0, COLUMNS)
    logits += mask * (LOW_H * LOW_W)
    columns += mask * W
    vertical = axis_of(inner_h, H, SIDE)
    across = taps(x[None, :], axis_of(inner_w, W, SIDE), LOW_W, SIDE)
    surveyed = survey(logits, across, taps(H, vertical, LOW_H, SIDE)[0] + 2, under, over, LOW_W, SPAN)
    if any_set(surveyed[1]):
        cursor = tl.load(columns + x, x < W, 0) if WRITE else tl.zeros((COLUMNS,), tl.int64)
        origin = (x + left).to(tl.int64) * height + top
        row = tl.arange(0, ROWS)[:, None]
        above = tl.zeros((COLUMNS,), tl.int32)
        for start in range(0, H + 1, ROWS):  # row H is empty, and ends the last runs
            kind = kind_under(surveyed, tl.cast(start, tl.int32), ROWS, vertical, LOW_H, SIDE)
            # A column's pixels are the bits of an integer.
            bits = tl.zeros((COLUMNS,), tl.int32) + tl.where(kind == 2, -1, 0)
            if kind == 3:
                values = pixels(logits, taps(start + row, vertical, LOW_H, SIDE), across, LOW_W)
                bits = tl.sum((values > threshold).to(tl.int32) << row, 0)
            bits = tl.where(x < W, bits & ((1 << tl.minimum(H - start, ROWS)) - 1), 0)
            changes = (bits ^ (bits << 1 | above)) & ((1 << ROWS) - 1)
            above = bits >> (ROWS - 1)
            if tl.max(changes) > 0:
                changed = changes[None, :] >> row & 1
                if WRITE:
                    slot = cursor[None, :] + (tl.cumsum(changed, 0) - 1)
                    tl.store(out + slot, origin[None, :] + (start + row), (changed > 0) & (slot < capacity))
                cursor += tl.sum(changed, 0)
        if not WRITE:
            tl.store(columns + 1 + x, cursor, x < W)


def edges(
    logits: Tensor, frame: Frame, threshold: float, place: Place, capacity: int | None = None
) -> tuple[Tensor, Tensor]:
    width = int(frame.size[1])
    levels = float(threshold), *sure_bounds(float(threshold), float(threshold))

    def walk(columns: Tensor, out: Tensor, write: bool) -> None:
        arguments = columns, out, *map(int, place), len(out), *levels
        span = triton.next_power_of_2(logits.shape[1])
        launch_on(
            edges_kernel, -(-width // STRIP.n), STRIP, logits, frame, *arguments, WRITE=write, SPAN=span
        )

    counts = logits.new_zeros(1 + len(logits) * width, dtype=torch.int64)
    walk(counts, counts, False)
    starts = counts.cumsum(0)
    out = starts.new_empty(int(starts[-1]) if capacity is None else capacity)
    if len(out):
        walk(starts, out, True)
    return out, starts[::width].diff()
