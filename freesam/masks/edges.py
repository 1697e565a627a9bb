"""The edges of a batch of masks, as one int64 vector that a single kernel fills and a single copy fetches.

It holds the number of edges, each mask's pixels above a higher and above a lower threshold, and the edges.
An edge is X * height + Y, plus its mask's index from bit `MASK_BIT` up. A run lies within one column and ends
one past its last pixel, so a run that goes on in the next column leaves two equal edges.
"""

from typing import NamedTuple, Self

import numpy as np

MASK_BIT = 40


def header_size(masks: int) -> int:
    return 1 + 2 * masks


class Edges(NamedTuple):
    areas: np.ndarray  # [M, 2]
    marked: np.ndarray  # with their masks' indexes, in any order

    @classmethod
    def of(cls, numbers: np.ndarray, masks: int) -> Self:
        """A copy of what is used of a vector that had room for all its edges."""
        start = header_size(masks)
        used = numbers[: start + numbers[0]].copy()
        return cls(used[1:start].reshape(masks, 2), used[start:])

    def by_mask(self) -> list[np.ndarray]:
        """Each mask's edges, in order."""
        is_sorted = (self.marked[:-1] <= self.marked[1:]).all()
        marked = self.marked if is_sorted else np.sort(self.marked)
        starts = marked.searchsorted(np.arange(len(self.areas)) << MASK_BIT)
        return np.split(marked & ((1 << MASK_BIT) - 1), starts)[1:]


def box_of(edges: np.ndarray, height: int) -> list[int]:
    """segment-anything's XYWH, whose sides end at the last pixel, from one mask's edges."""
    if not len(edges):
        return [0, 0, 0, 0]
    left, right = int(edges[0]) // height, int(edges[-2]) // height
    top, bottom = int((edges[::2] % height).min()), int(((edges[1::2] - 1) % height).max())
    return [left, top, right - left, bottom - top]
