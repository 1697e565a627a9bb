"""Removing a mask's small holes and islands, its lesser pieces, and its no-data."""

from dataclasses import replace

import numpy as np

from freesam.masks import spans
from freesam.masks.records import Mask
from freesam.masks.rle import from_mask, to_patch


def without_small_regions(mask: Mask, size: tuple[int, int], least: float) -> Mask:
    """The mask without holes and islands of under `least` pixels; `mask` itself if it has none.

    The result is that of segment-anything's `remove_small_regions`, so the largest island always stays.
    """
    own = spans.from_runs(mask.runs, size[0])
    holes = _small_holes(own, size, least)
    own = spans.union([own, holes]) if len(holes) else own
    island, areas = _regions(own)
    kept = areas >= least
    if not len(holes) and kept.all():
        return mask
    if not kept.any():  # OpenCV numbers regions by 2 x 2 blocks, and that order decides between equal ones
        kept = island == island[np.lexsort((own[:, 0] // 2, own[:, 1] // 2, -areas))[0]]
    return with_spans(mask, own[kept], size)


def largest_piece(mask: Mask, size: tuple[int, int]) -> Mask:
    """A corner does not connect, so the result is one polygon."""
    if not mask.area:
        return mask
    own = spans.from_runs(mask.runs, size[0])
    piece, areas = _regions(own, corners=False)
    return with_spans(mask, own[piece == piece[areas.argmax()]], size)


def clipped(mask: Mask, no_data: np.ndarray) -> Mask:
    """The mask without its no-data, which is H x W bool. It is empty if it was mostly no-data, and so are
    all its points."""
    height, width = no_data.shape
    x0, y0, x1, y1 = mask.corners
    if not no_data[y0 : y1 + 1, x0 : x1 + 1].any() or not mask.area:
        return mask
    (rows, columns), patch = to_patch(mask.runs, height)
    patch &= ~no_data[rows, columns]
    missed = [no_data[min(int(y), height - 1), min(int(x), width - 1)] for x, y in mask.point_coords]
    if missed and all(missed) and 2 * np.count_nonzero(patch) < mask.area:
        patch[:] = False
    box = columns.start, rows.start, columns.stop, rows.stop
    return with_spans(mask, spans.placed(spans.from_runs(from_mask(patch), len(patch)), box), (height, width))


def with_spans(mask: Mask, own: np.ndarray, size: tuple[int, int]) -> Mask:
    return replace(mask, runs=spans.to_runs(own, size), bbox=spans.bbox(own))


def _regions(own: np.ndarray, *, corners: bool = True) -> tuple[np.ndarray, np.ndarray]:
    """For each span, the number of its region and that region's area."""
    region = spans.islands(own, corners=corners)
    return region, np.bincount(region, own[:, 2] - own[:, 1])[region]


def _small_holes(own: np.ndarray, size: tuple[int, int], least: float) -> np.ndarray:
    """The spans of the background's regions of under `least` pixels, also at the image's edge."""
    height, width = size
    # A margin of at least `least` pixels cannot count as a hole, just like the background it was cut from.
    margin = int(min(least // height + 1, width))
    x, _, wide, _ = spans.bbox(own)
    left, right = max(x - margin, 0), min(x + wide + 1 + margin, width)
    runs = spans.to_runs(own - np.array([left, 0, 0]), (height, right - left))
    background = spans.from_runs(np.append(0, runs) if runs[0] else runs[1:], height)
    return background[_regions(background)[1] < least] + np.array([left, 0, 0])
