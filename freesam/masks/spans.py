"""Masks as spans, so that work on them grows with their outlines and not with the image.

Spans are int64 [N, 3]: X, the first Y, and one past the last Y. They are sorted, and do not overlap.
"""

import numpy as np

from freesam.masks.rle import run_lengths, to_columns

Rect = tuple[int, int, int, int]  # XYXY, ending one past the last pixel

_COLUMN = 1 << 32  # more than any image's height


def from_runs(runs: np.ndarray, height: int) -> np.ndarray:
    spans = np.stack(to_columns(runs, height), 1)
    return spans[spans[:, 1] < spans[:, 2]]


def to_runs(spans: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    return run_lengths((spans[:, :1] * size[0] + spans[:, 1:]).ravel(), size[0] * size[1])


def placed(spans: np.ndarray, crop: Rect, step: int = 1) -> np.ndarray:
    """In the image's pixels, from those of a crop that took every `step`th pixel."""
    left, top, _, _ = crop
    if step == 1:
        return spans + np.array([left, top, top])
    span, x = ranges(spans[:, 0] * step, (spans[:, 0] + 1) * step)
    wide = np.column_stack([x + left, spans[span, 1:] * step + top])
    return inside(wide[np.argsort(x, kind="stable")], crop)


def area(spans: np.ndarray) -> int:
    return int((spans[:, 2] - spans[:, 1]).sum())


def bounds(spans: np.ndarray) -> Rect:
    """There must be a span."""
    return int(spans[0, 0]), int(spans[:, 1].min()), int(spans[-1, 0]) + 1, int(spans[:, 2].max())


def bbox(spans: np.ndarray) -> list[int]:
    """As a `Mask` has it."""
    x0, y0, x1, y1 = bounds(spans) if len(spans) else (0, 0, 1, 1)
    return [x0, y0, x1 - x0 - 1, y1 - y0 - 1]


def inside(spans: np.ndarray, rect: Rect) -> np.ndarray:
    left, top, right, bottom = rect
    first, last = np.searchsorted(spans[:, 0], [left, right])
    part = spans[first:last].copy()
    part[:, 1:] = np.minimum(np.maximum(part[:, 1:], top), bottom)
    return part[part[:, 1] < part[:, 2]]


def shared(one: np.ndarray, other: np.ndarray) -> int:
    """How many pixels are in both."""
    i, j = meetings(one, other)
    return int((np.minimum(one[i, 2], other[j, 2]) - np.maximum(one[i, 1], other[j, 1])).sum())


def meetings(one: np.ndarray, other: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The indices of each pair of spans that have a pixel in common."""
    (starts, ends), (other_starts, other_ends) = _flat(one), _flat(other)
    return ranges(
        np.asarray(other_ends.searchsorted(starts, "right")), np.asarray(other_starts.searchsorted(ends))
    )


def union(masks: list[np.ndarray]) -> np.ndarray:
    starts, ends = np.sort(_flat(np.concatenate(masks)))
    gap = starts[1:] > ends[:-1]
    starts, ends = starts[np.append(True, gap)], ends[np.append(gap, True)]
    return np.stack([starts // _COLUMN, starts % _COLUMN, ends % _COLUMN], 1)


def islands(spans: np.ndarray, *, corners: bool = True) -> np.ndarray:
    """A number for each span, which those that are connected share. corners: whether a corner connects."""
    i, j = meetings(spans + np.array([1, -corners, corners]), spans)
    root = np.arange(len(spans))
    while (root[i] != root[j]).any():
        np.minimum.at(root, np.maximum(root[i], root[j]), np.minimum(root[i], root[j]))
        while (root[root] != root).any():
            root = root[root]
    return root


def body(spans: np.ndarray) -> Rect:
    """The bounds without the stray specks that SAM leaves: islands of under 1% of the largest."""
    island = islands(spans)
    areas = np.bincount(island, spans[:, 2] - spans[:, 1])
    return bounds(spans[areas[island] * 100 >= areas.max()])


def _flat(spans: np.ndarray) -> np.ndarray:
    return spans[:, 0] * _COLUMN + spans[:, 1:].T


def ranges(starts: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For all the ranges, one after another: which range each value is of, and the values."""
    counts = ends - starts
    which = np.repeat(np.arange(len(counts)), counts)
    return which, np.arange(len(which)) + (ends - counts.cumsum())[which]
