"""COCO's run lengths: down one column after another, starting with a run of background that may be empty."""

import numpy as np


def run_lengths(edges: np.ndarray, pixels: int) -> np.ndarray:
    """The int64 run lengths of a mask of `pixels` pixels, from the edges that the mask kernels give."""
    joined = np.flatnonzero(edges[1:] == edges[:-1])  # a run that goes on in the next column
    if len(joined):
        edges = np.delete(edges, np.concatenate([joined, joined + 1]))
    ends = np.concatenate([[0], edges, [pixels]])
    lengths = ends[1:] - ends[:-1]
    return lengths if lengths[-1] else lengths[:-1]


def to_mask(lengths: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """A new H x W bool array, column-major as segment-anything's are. Columns beside the mask are never
    written, so the system need not give them memory."""
    flat = np.zeros(size[0] * size[1], bool)
    ends = lengths[: len(lengths) // 2 * 2].cumsum().tolist()
    target = flat.data.cast("B")  # a memoryview's slices are quicker than an array's
    ones = memoryview(b"\1" * int(lengths[1::2].max(initial=0)))
    for start, stop in zip(ends[::2], ends[1::2], strict=True):
        target[start:stop] = ones[: stop - start]
    return flat.reshape(size[::-1]).T
