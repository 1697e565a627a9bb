"""Masks as the writers get them, made without a model."""

from pathlib import Path

import numpy as np
from hypothesis import strategies as st

from freesam.jobs.rendering import render
from freesam.jobs.work import Item, Settings
from freesam.masks.records import Mask

ITEM = Item(Path("in/a.jpg"), "a", "a.jpg", 1)


def record(array, prompt=None, points=((1.0, 1.5),)):
    flat = array.T.ravel()
    runs = np.diff([0, *np.flatnonzero(np.diff(flat, prepend=False)), flat.size])
    y, x = (axis.tolist() for axis in np.nonzero(array))
    bbox = [min(x), min(y), max(x) - min(x), max(y) - min(y)] if x else [0, 0, 0, 0]
    return Mask(runs, bbox, 0.75, 0.5, [list(p) for p in points], [0, 0, *array.shape[::-1]], prompt)


def rendered(masks, format, item=ITEM, size=None, **settings):
    masks = [record(mask) if isinstance(mask, np.ndarray) else mask for mask in masks]
    size = size or masks[0].crop_box[:1:-1]
    return render(item, np.zeros((*size, 3), np.uint8), masks, Settings(format, **settings))


@st.composite
def mask_sets(draw):
    """Of one size: noise with holes and pieces, a chessboard, nested frames, a pixel, and a full mask."""
    height, width = draw(st.integers(1, 24)), draw(st.integers(1, 24))
    random = np.random.default_rng(draw(st.integers(0, 2**32)))
    y, x = np.mgrid[:height, :width]
    depth = np.minimum.reduce([y, x, height - 1 - y, width - 1 - x])
    pixel = (y == random.integers(height)) & (x == random.integers(width))
    noise = [(random.random((height, width)) < share) | pixel for share in (0.1, 0.5, 0.7, 0.9)]
    return [*noise, (x + y) % 2 == 0, depth % 2 == 0, pixel, np.ones((height, width), bool)]
