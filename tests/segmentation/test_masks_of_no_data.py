from dataclasses import replace
from unittest import mock

import numpy as np
from hypothesis import given
from hypothesis.extra.numpy import arrays
from mask_records import record

from freesam.masks.rle import to_mask
from freesam.segmentation import no_data
from freesam.segmentation.settings import AutomaticSettings

SIZE = 6, 30


def as_mask(pixels, points=(), score=0.9):
    return replace(record(pixels, points=points), predicted_iou=score)


def columns(start, end):
    pixels = np.zeros(SIZE, bool)
    pixels[:, start:end] = True
    return pixels


@given(arrays(bool, SIZE), arrays(bool, SIZE))
def test_clipping_removes_the_no_data_and_nothing_else(pixels, missing):
    found, wanted = no_data.clipped(as_mask(pixels), missing), as_mask(pixels & ~missing)
    assert (found.runs.tolist(), found.bbox, found.area) == (wanted.runs.tolist(), wanted.bbox, wanted.area)


def test_automatic_masks_of_the_no_data_go_and_objects_beside_it_stay():
    masks = [
        as_mask(columns(0, 18), [[3, 3]]),  # the no-data with a margin
        as_mask(columns(0, 16), [[15.5, 3]]),  # the same, from a point on its fringe
        as_mask(columns(0, 20), [[18, 3]]),  # a dark object that merges with it
        as_mask(columns(0, 30), [[25, 3]], 0.8),  # everything, which duplicates the next
        as_mask(columns(15, 30), [[25, 3]]),
    ]
    with mock.patch.object(no_data, "find_masks", return_value=masks) as find_masks:
        found = no_data.find_objects(None, None, columns(0, 15), AutomaticSettings.with_grid())
        assert no_data.find_objects(None, None, columns(0, 30), AutomaticSettings.with_grid()) == []
    np.testing.assert_array_equal(
        [to_mask(mask.runs, SIZE) for mask in found], [columns(15, 20), columns(15, 30)]
    )
    assert find_masks.call_count == 1
