"""Filling holes and specks, against SciPy's connected components."""

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from kernel_cases import DEVICE
from scipy import ndimage

from freesam.segmentation.regions import filled


@given(st.integers(0, 3), st.integers(1, 20), st.integers(1, 20), st.floats(-3, 3), *[st.integers(0, 30)] * 2)
def test_small_regions_change_sides(count, height, width, threshold, hole_area, speck_area):
    logits = np.random.default_rng(height).standard_normal((count, height, width), np.float32)
    threshold = float(np.float32(threshold))
    wanted = logits.copy()
    for mask, target in zip(logits > threshold, wanted, strict=True):
        for side, most, margin in ((~mask, hole_area, 10), (mask, speck_area, -10)):
            labels, _ = ndimage.label(side, np.ones((3, 3)))
            target[side & (np.bincount(labels.ravel())[labels] <= most)] = threshold + margin
    given = torch.tensor(logits, device=DEVICE)
    assert np.array_equal(filled(given, threshold, hole_area, speck_area).cpu(), wanted)
    assert np.array_equal(given.cpu(), logits)
