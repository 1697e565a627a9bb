"""From low-resolution logits to masks, their measures and their runs, computing only pixels near an outline.

A block is a few adjacent pixels that interpolate the same 3 x 3 logits. If those are all on one side of a
threshold, so is the block. NumPy never fuses a multiply and an add, so every path gives a pixel one value.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from freesam.kernels.mask_frame import Frame, Place, column_edges, require_three_taps, sure_bounds
from freesam.masks.edges import MASK_BIT

_PIXELS = 1 << 16  # computed at a time, so that they stay in the cache


class _Axis(NamedTuple):
    first: np.ndarray  # [blocks]: the first of a block's three logits
    start: np.ndarray  # [blocks]: its first pixel
    length: np.ndarray  # [blocks]
    pixel: np.ndarray  # [P, blocks]: its pixels, with the last repeated in a short block
    real: np.ndarray  # [P, blocks]: false for the repeats
    weights: np.ndarray  # [3, pixels]


def _source(index: np.ndarray, before: int, after: int) -> np.ndarray:
    step = float(np.float32(before / after))
    return np.maximum(((index + 0.5) * step - 0.5).astype(np.float32), 0)


@functools.lru_cache(64)
def _axis(low: int, side: int, inner: int, outer: int) -> _Axis:
    inner = min(inner, side)
    middle = _source(np.arange(outer), inner, outer)
    before = np.minimum(np.floor(middle), inner - 1)
    frac = middle - before
    a, b = (np.minimum(_source(i, low, side), low - 1) for i in (before, np.minimum(before + 1, inner - 1)))
    first = np.minimum(a.astype(np.int64), low - 3)
    taps = first + np.arange(3)[:, None]
    weights = (1 - frac) * np.maximum(1 - abs(a - taps), 0) + frac * np.maximum(1 - abs(b - taps), 0)
    most = -(-outer * side // (inner * low))
    start = np.flatnonzero((np.arange(outer) - np.searchsorted(first, first)) % most == 0)
    length = np.diff(start, append=outer)
    within = np.arange(length.max())[:, None]
    pixel = start + np.minimum(within, length - 1)
    return _Axis(first[start], start, length, pixel, within < length, weights.astype(np.float32))


def _prepare(logits: Tensor, frame: Frame) -> tuple[np.ndarray, _Axis, _Axis]:
    frame = frame.for_logits(logits)
    require_three_taps(logits, frame)
    down, across = (
        _axis(logits.shape[1 + i], frame.side, int(frame.input_size[i]), int(frame.size[i])) for i in (0, 1)
    )
    return logits.detach().float().numpy(), down, across


def _mix(weights: np.ndarray, values: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore", over="ignore"):
        total = weights[0] * values[0]
        total += weights[1] * values[1]
        total += weights[2] * values[2]
    return total


def _classify(logits: np.ndarray, down: _Axis, across: _Axis, low: float, high: float) -> np.ndarray:
    """For each block: 1 if it is certainly under `low`, 2 if certainly over `high`, else 3."""
    under, over = sure_bounds(low, high)
    logits = logits[: down.first[-1] + 3, : across.first[-1] + 3]
    kinds = 3 - 2 * (logits < under).view(np.uint8) - ((logits > over) & (logits < 3e38)).view(np.uint8)
    kinds = (kinds[:-2] | kinds[1:-1] | kinds[2:])[down.first]
    return (kinds[:, :-2] | kinds[:, 1:-1] | kinds[:, 2:]).take(across.first, 1)


def _unsure(
    logits: np.ndarray, down: _Axis, across: _Axis, kinds: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """The blocks of kind 3, some at a time: their rows [K], columns [K] and values [P, Q, K]."""
    blocks = np.flatnonzero(kinds == 3)
    count = max(1, _PIXELS // (len(down.pixel) * len(across.pixel)))
    patch = np.arange(3)[:, None, None] + logits.shape[1] * np.arange(3)[:, None]
    for begin in range(0, len(blocks), count):
        i, j = np.divmod(blocks[begin : begin + count], kinds.shape[1])
        taps = logits.take(patch + (down.first[i] * logits.shape[1] + across.first[j]))
        lines = _mix(across.weights.take(across.pixel.take(j, 1), 1), taps[:, :, None])
        yield i, j, _mix(down.weights.take(down.pixel.take(i, 1), 1)[:, :, None], lines)


def _paint(logits: np.ndarray, down: _Axis, across: _Axis, threshold: float) -> tuple[np.ndarray, int, int]:
    """A part of the mask that holds all of its pixels, and that part's top and left."""
    kinds = _classify(logits, down, across, threshold, threshold)
    used = kinds > 1
    rows, columns = np.flatnonzero(used.any(1)), np.flatnonzero(used.any(0))
    if not len(rows):
        return np.zeros((0, 0), bool), 0, 0
    high, wide = slice(rows[0], rows[-1] + 1), slice(columns[0], columns[-1] + 1)
    part = used[high, wide].repeat(across.length[wide], 1).repeat(down.length[high], 0)
    top, left = down.start[rows[0]], across.start[columns[0]]
    for i, j, values in _unsure(logits, down, across, kinds):
        y, x = down.pixel.take(i, 1) - top, across.pixel.take(j, 1) - left
        part.reshape(-1)[y[:, None] * part.shape[1] + x] = values > threshold
    return part, top, left


def enlarge(logits: Tensor, frame: Frame, threshold: float | None) -> Tensor:
    masks, down, across = _prepare(logits, frame)
    out = np.zeros((len(masks), *frame.size), np.float32 if threshold is None else bool)
    for mask, target in zip(masks, out, strict=True):
        if threshold is None:
            taps = across.first.repeat(across.length) + np.arange(3)[:, None]
            lines = _mix(across.weights, mask[: down.first[-1] + 3].take(taps, 1).swapaxes(0, 1))
            for first, start, stop in zip(down.first, down.start, down.start + down.length, strict=True):
                target[start:stop] = _mix(down.weights[:, start:stop, None], lines[first : first + 3])
        else:
            part, top, left = _paint(mask, down, across, float(threshold))
            target[top : top + part.shape[0], left : left + part.shape[1]] = part
    return torch.from_numpy(out)


def _measure(logits: np.ndarray, down: _Axis, across: _Axis, levels: list[float]) -> list[int]:
    kinds = _classify(logits, down, across, min(levels), max(levels))
    sure = kinds == 2
    areas = np.full(3, down.length @ (sure @ across.length))
    rows, columns = sure.any(1).repeat(down.length), sure.any(0).repeat(across.length)
    for i, j, values in _unsure(logits, down, across, kinds):
        real = down.real.take(i, 1)[:, None] & across.real.take(j, 1)
        above = [(values > level) & real for level in levels]
        areas += [np.count_nonzero(each) for each in above]
        rows[down.pixel.take(i, 1)[above[1].any(1)]] = True
        columns[across.pixel.take(j, 1)[above[1].any(0)]] = True
    y, x = np.flatnonzero(rows), np.flatnonzero(columns)
    return [*areas, *((x[0], y[0], x[-1], y[-1]) if len(x) else (0, 0, 0, 0))]


def measure(
    logits: Tensor, frame: Frame, threshold: float, offset: float, wanted: Tensor | None = None
) -> Tensor:
    masks, down, across = _prepare(logits, frame)
    levels = [float(threshold + offset), float(threshold), float(threshold - offset)]
    out = np.zeros((len(masks), 7), np.int64)
    for index in range(len(masks)) if wanted is None else np.flatnonzero(wanted):
        out[index] = _measure(masks[index], down, across, levels)
    return torch.from_numpy(out)


def edges(
    logits: Tensor, frame: Frame, threshold: float, offset: float, place: Place, capacity: int | None = None
) -> Tensor:
    masks, down, across = _prepare(logits, frame)
    levels = [float(threshold + offset), float(threshold), float(threshold - offset)]
    found, areas = [np.zeros(0, np.int64)], np.zeros((len(masks), 2), np.int64)
    for index, mask in enumerate(masks):
        part, top, left = _paint(mask, down, across, float(threshold))
        own = column_edges(part, Place(place.top + top, place.left + left, place.height))
        found.append(own + (index << MASK_BIT))
        areas[index] = _measure(mask, down, across, levels)[0:3:2] if offset else np.count_nonzero(part)
    kept = joined = np.concatenate(found)
    if capacity is not None:
        kept = np.pad(joined[:capacity], (0, max(0, capacity - len(joined))))
    return torch.from_numpy(np.concatenate([[len(joined)], areas.ravel(), kept]))
