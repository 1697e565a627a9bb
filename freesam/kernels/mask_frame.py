"""Where low-resolution logits lie in an image, and where a mask's runs begin and end."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from freesam.errors import FreesamError


class Frame(NamedTuple):
    """Where an image lies in a model's square input: resized to `input_size`, in the top left corner.

    Logits go back by bilinear interpolation to side x side, a crop to `input_size`, and again to `size`.
    """

    side: int
    input_size: tuple[int, int]  # height, width
    size: tuple[int, int]  # of the image itself
    direct: bool = False  # whether logits go straight to `size`. The image must then fill the square.

    def for_logits(self, logits: Tensor) -> "Frame":
        """The frame whose two interpolations are the ones to apply to these logits [M, h, w]."""
        side = logits.shape[-1]
        return Frame(side, (side, side), self.size) if self.direct else self

    def to_input(self, points: np.ndarray) -> np.ndarray:
        """X and Y [..., 2] in the image's pixels, as float32 in the input's."""
        return (points * np.divide(self.input_size, self.size)[::-1]).astype(np.float32)


class Place(NamedTuple):
    """A mask's corner in a larger image, and that image's height."""

    top: int
    left: int
    height: int


def require_three_taps(logits: Tensor, frame: Frame) -> None:
    """Reject sizes at which a pixel is not a weighted sum of 3 x 3 adjacent logits."""
    if logits.ndim != 3 or not (3 <= logits.shape[1] <= frame.side and 3 <= logits.shape[2] <= frame.side):
        raise FreesamError(
            f"logits must be M x h x w, with h and w from 3 to {frame.side}, not {list(logits.shape)}"
        )
    if min(frame.size) < 1 or min(frame.input_size) < 1:
        raise FreesamError(
            f"masks cannot be resized from {tuple(frame.input_size)} to {tuple(frame.size)} pixels"
        )


def sure_bounds(low: float, high: float) -> tuple[float, float]:
    """Logits under the first bound give pixels under `low`, and over the second over `high`, in spite of
    rounding."""
    return low - 1e-5 * abs(low) - 1e-30, high + 1e-5 * abs(high) + 1e-30


def column_edges(mask: np.ndarray, place: Place) -> np.ndarray:
    """The edges of an H x W bool mask, as `masks.edges` defines them."""
    height, width = mask.shape
    padded = np.zeros((width, height + 2), bool)
    padded[:, 1:-1] = mask.T
    column, row = np.divmod(np.flatnonzero(padded[:, 1:] != padded[:, :-1]), height + 1)
    return (column + place.left) * place.height + row + place.top
