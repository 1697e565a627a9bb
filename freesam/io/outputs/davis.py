"""A frame's masks as DAVIS stores them: a palette PNG in which each pixel is its object's id."""

from collections.abc import Mapping

import numpy as np

from freesam.io.outputs.png import blank_rows, png_of

LARGEST_ID = 255
# Pascal VOC's colours: an id's bits go to red, green and blue in turn, from their highest bits down.
_PALETTE = bytes(
    sum((index >> (3 * turn + channel) & 1) << (7 - turn) for turn in range(3))
    for index in range(LARGEST_ID + 1)
    for channel in range(3)
)


def davis_png(masks: Mapping[int, np.ndarray], size: tuple[int, int]) -> bytes:
    """masks: H x W bool, by id. Where they overlap, the lowest id wins."""
    rows, pixels = blank_rows(size)
    for number in sorted(masks, reverse=True):
        np.copyto(pixels, np.uint8(number), where=masks[number])
    return png_of(rows, _PALETTE)
