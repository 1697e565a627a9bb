"""Changing the rings of a mask's outline. A ring is N x 2 points (X, Y), without a repeat of the first."""

import numpy as np


def through_pixels(ring: np.ndarray) -> np.ndarray:
    """From a ring of `to_rings`, the pixels just inside it. For tools that draw a polygon's edge too."""
    ends = np.roll(ring, -1, 0)
    along = np.sign(ends - ring)
    inward = along[:, ::-1] * (-1, 1)
    path = np.hstack([ring + (inward + along - 1) // 2, ends + (inward - along - 1) // 2]).reshape(-1, 2)
    moves = (path != np.roll(path, -1, 0)).any(1)
    return path[moves] if moves.any() else path[:1]


def simplified(ring: np.ndarray, tolerance: float) -> np.ndarray:
    """Some of its points, such that none of the others is more than `tolerance` from the new ring.

    This is Douglas and Peucker's method, on all the edges at once. A ring that would lose its area is kept.
    """
    path = np.append(ring, ring[:1], 0) @ (1, 1j)
    kept = np.zeros(len(path), bool)
    kept[[0, np.abs(path - path[0]).argmax(), -1]] = True
    while True:
        corners, edge = np.flatnonzero(kept), kept[:-1].cumsum() - 1
        start = path[corners[edge]]
        step, offset = path[corners[edge + 1]] - start, path[:-1] - start
        share = (offset * step.conj()).real / np.maximum((step * step.conj()).real, 1e-9)
        # Rounded, so that no machine's last bit decides between points that are equally far.
        distance = np.abs(offset - step * share.clip(0, 1)).round(6)
        farthest = np.maximum.reduceat(distance, corners[:-1])[edge]
        (found,) = np.nonzero((distance == farthest) & (distance > tolerance))
        if not len(found):
            return ring[kept[:-1]] if _area(path[kept]) else ring
        kept[found[np.diff(edge[found], prepend=-1) > 0]] = True


def _area(path: np.ndarray) -> float:
    return float((path[:-1].conj() * path[1:]).imag.sum() / 2)
