"""A mask's pieces and rings, and the polygons that trainers draw."""

import cv2
import numpy as np
import shapely
from hypothesis import given
from hypothesis import strategies as st
from mask_records import mask_sets, record
from scipy import ndimage

from freesam.io.outputs.yolo_dataset import training_polygon
from freesam.masks.cleaning import largest_piece
from freesam.masks.outlines import simplified, through_pixels
from freesam.masks.polygons import to_rings
from freesam.masks.rle import to_mask


@given(mask_sets())
def test_the_largest_piece(arrays):
    for array in arrays:
        pieces, _ = ndimage.label(array)
        kept = to_mask(largest_piece(record(array), array.shape).runs, array.shape)
        assert len(set(pieces[kept])) == 1 and kept.sum() == np.bincount(pieces[array]).max()


@given(mask_sets(), st.sampled_from([0.5, 1, 3]))
def test_a_simplified_ring_stays_near(arrays, tolerance):
    for piece in to_rings(record(arrays[2]).runs, len(arrays[2])):
        for ring in piece:
            new = shapely.Polygon(simplified(ring, tolerance))
            assert new.area and new.exterior.distance(shapely.points(ring)).max() <= tolerance + 1e-6


@given(mask_sets())
def test_rings_through_pixels_fill_to_the_mask(arrays):
    for array in arrays:
        drawn = np.zeros(array.shape, np.uint8)
        for piece in to_rings(record(array).runs, len(array)):
            cv2.fillPoly(drawn, [through_pixels(ring).astype(np.int32) for ring in piece], 1)
        np.testing.assert_array_equal(drawn, array)


@given(mask_sets())
def test_a_training_polygon_is_inside_the_image_and_never_flat(arrays):
    for array in arrays:
        polygon = training_polygon(record(array).runs, len(array), 0.75)
        assert len(polygon) >= 3 and np.ptp(polygon, axis=0).all()
        assert array[*polygon.astype(int).T[::-1]].all() and (polygon.round() == polygon // 1).all()
