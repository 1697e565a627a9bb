"""Keeping the pixels that hold no data out of masks. `no_data` is H x W bool."""

import numpy as np

from freesam.masks.cleaning import clipped
from freesam.masks.records import Mask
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
