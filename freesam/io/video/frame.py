"""One frame of a video."""

from fractions import Fraction
from typing import NamedTuple

import numpy as np

DEFAULT_DURATION = Fraction(1, 24)  # of a frame in a folder: DAVIS was filmed at this rate


class Frame(NamedTuple):
    pixels: np.ndarray  # H x W x 3 uint8 RGB, upright
    time: Fraction  # in seconds from the first frame; always later than the frame before
    duration: Fraction
    aspect: Fraction = Fraction(1)  # a pixel's width over its height
    file_name: str | None = None  # in a folder of frames
