"""COCO's run lengths: down one column after another, starting with a run of background that may be empty."""

import itertools
from collections.abc import Sequence

import numpy as np

_DIGIT_LIMITS = 16 << 5 * np.arange(12, dtype=np.int64)  # what 1, 2, ... signed digits of 5 bits cannot hold


def run_lengths(edges: np.ndarray, pixels: int) -> np.ndarray:
    """The int64 run lengths of a mask of `pixels` pixels, from the edges that the mask kernels give."""
    joined = np.flatnonzero(edges[1:] == edges[:-1])  # a run that goes on in the next column
    if len(joined):
        edges = np.delete(edges, np.concatenate([joined, joined + 1]))
    ends = np.concatenate([[0], edges, [pixels]])
    lengths = ends[1:] - ends[:-1]
    return lengths if lengths[-1] else lengths[:-1]


def from_mask(mask: np.ndarray) -> np.ndarray:
    """The int64 run lengths of an H x W bool array."""
    flat = mask.ravel("F")
    edges = np.flatnonzero(flat[1:] != flat[:-1]) + 1
    return np.diff(np.concatenate([[0, 0] if flat[0] else [0], edges, [flat.size]]))


def to_mask(lengths: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """A new H x W bool array, column-major as segment-anything's are. Columns beside a narrow mask are never
    written, so the system need not give them memory."""
    values, pixels = np.arange(len(lengths)) % 2 == 1, size[0] * size[1]
    inner = slice(1, len(lengths) // 2 * 2)  # from the mask's first pixel to its last
    span = lengths[inner].sum()
    if 4 * span > pixels and lengths.sum() == pixels:  # a wide mask: one array is quicker than two
        flat = values.repeat(lengths)
    else:
        flat = np.zeros(pixels, bool)
        flat[lengths[0] : lengths[0] + span] = values[inner].repeat(lengths[inner])
    return flat.reshape(size[::-1]).T


def to_strings(masks: Sequence[np.ndarray]) -> list[str]:
    """Each mask's run lengths as COCO's compressed `counts`. All go through NumPy together, whereas
    pycocotools would hold the GIL to convert them one number at a time."""
    if not masks:
        return []
    bounds = [0, *itertools.accumulate(map(len, masks))]
    lengths = np.concatenate(masks, dtype=np.int64)
    # From a mask's fourth run on, the format stores the difference from the last run of the same colour.
    values = lengths.copy()
    values[2:] -= lengths[:-2]
    plain = [i for start, end in itertools.pairwise(bounds) for i in range(start, min(start + 3, end))]
    values[plain] = lengths[plain]
    digits = _DIGIT_LIMITS.searchsorted(values ^ (values >> 63), "right") + 1
    ends = digits.cumsum()
    starts = ends - digits
    shifts = 5 * (np.arange(ends[-1]) - starts.repeat(digits))
    codes = ((values.repeat(digits) >> shifts) & 31) + (48 + 32)  # 32 says that another digit follows
    codes[ends - 1] -= 32
    text = codes.astype(np.uint8).tobytes().decode("ascii")
    return [text[start:end] for start, end in itertools.pairwise([*starts[bounds[:-1]].tolist(), len(text)])]


def to_columns(lengths: np.ndarray, height: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """X, the first Y and the Y past the last, of each stretch of the mask within a column, in order."""
    edges = lengths.cumsum()[: len(lengths) // 2 * 2]
    starts, ends = edges[::2], edges[1::2]
    x = starts // height
    spanned = (ends - 1) // height - x + 1
    if (spanned != 1).any():
        x = (x - spanned.cumsum() + spanned).repeat(spanned) + np.arange(spanned.sum())
        starts, ends = starts.repeat(spanned), ends.repeat(spanned)
    return x, np.maximum(starts - x * height, 0), np.minimum(ends - x * height, height)


def to_patch(lengths: np.ndarray, height: int) -> tuple[tuple[slice, slice], np.ndarray]:
    """The rows and columns of the mask's box, and the mask within them as a bool array."""
    x, y0, y1 = to_columns(lengths, height)
    if not len(x):
        return np.s_[0:0, 0:0], np.zeros((0, 0), bool)
    top, bottom, left, right = int(y0.min()), int(y1.max()), int(x[0]), int(x[-1]) + 1
    offsets = (x - left) * (bottom - top) - top
    edges = np.zeros(2 * len(x) + 1, np.int64)
    edges[1::2], edges[2::2] = offsets + y0, offsets + y1
    return np.s_[top:bottom, left:right], to_mask(edges[1:] - edges[:-1], (bottom - top, right - left))
