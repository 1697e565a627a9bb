"""Keeping the pixels that hold no data out of masks. `no_data` is H x W bool."""

from dataclasses import replace

import numpy as np

from freesam.kernels.mask_frame import Place, column_edges
from freesam.masks import spans
from freesam.masks.records import Mask
from freesam.masks.rle import run_lengths, to_patch
from freesam.models.segmenter import Segmenter
from freesam.segmentation.automatic import find_masks
from freesam.segmentation.cleaning import suppress
from freesam.segmentation.settings import AutomaticSettings

_FRINGE = 0.1  # an automatic mask with less than this share of data outlines the no-data, not an object


def find_objects(
    segmenter: Segmenter, pixels: np.ndarray, no_data: np.ndarray | None, settings: AutomaticSettings
) -> list[Mask]:
    """`find_masks`, for an image that may have no-data."""
    if no_data is None or not no_data.any():
        return find_masks(segmenter, pixels, settings)
    if no_data.all():
        return []
    pairs = [(mask, clipped(mask, no_data)) for mask in find_masks(segmenter, pixels, settings)]
    masks = [rest for mask, rest in pairs if rest.area > _FRINGE * mask.area]
    # Masks that differed only in their no-data are now duplicates.
    boxes, scores = [mask.corners for mask in masks], [mask.predicted_iou for mask in masks]
    kept = suppress(boxes, scores, max(settings.box_nms_thresh, settings.crop_nms_thresh))
    return [masks[index] for index in sorted(kept)]


def clipped(mask: Mask, no_data: np.ndarray) -> Mask:
    """The mask without its no-data. It is empty if it was mostly no-data, and so are all its points."""
    height, width = no_data.shape
    x0, y0, x1, y1 = mask.corners
    if not no_data[y0 : y1 + 1, x0 : x1 + 1].any() or not mask.area:
        return mask
    (rows, columns), patch = to_patch(mask.runs, height)
    patch &= ~no_data[rows, columns]
    missed = [no_data[min(int(y), height - 1), min(int(x), width - 1)] for x, y in mask.point_coords]
    if missed and all(missed) and 2 * np.count_nonzero(patch) < mask.area:
        patch[:] = False
    runs = run_lengths(column_edges(patch, Place(rows.start, columns.start, height)), height * width)
    return replace(mask, runs=runs, bbox=spans.bbox(spans.from_runs(runs, height)))
