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
    inner = lengths[1 : len(lengths) // 2 * 2]  # from the first pixel of the mask to its last
    span = np.repeat(np.arange(len(inner)) % 2 == 0, inner)
    flat[lengths[0] : lengths[0] + len(span)] = span
    return flat.reshape(size[::-1]).T
