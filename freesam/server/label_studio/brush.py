"""Label Studio's brush masks: run lengths of an RGBA image's bytes, row by row, packed into bits.

The header has the number of bytes (32 bits), the bits of a value less one (5), and four widths that a run's
length may have, each less one (4). A run is a 1, the index of a width (2), its length less one, and a value.
"""

import numpy as np

from freesam.masks.rle import from_mask, to_mask

_WIDTHS = 3, 4, 8, 16  # Label Studio's own. Every run here has the last.
_LONGEST = 1 << 16


def to_brush(runs: np.ndarray, size: tuple[int, int]) -> list[int]:
    """From COCO's run lengths. All four channels are 255 on the mask, and 0 off it."""
    lengths = 4 * from_mask(to_mask(runs, size).T)
    pieces = -(-lengths // _LONGEST)
    values = (np.arange(len(lengths)) % 2 * 255).repeat(pieces)
    stored = np.full(len(values), _LONGEST - 1)
    stored[pieces.cumsum()[pieces > 0] - 1] = (lengths[pieces > 0] - 1) % _LONGEST
    header = _bits([4 * size[0] * size[1]], 32), _bits([8 - 1], 5), _bits(np.subtract(_WIDTHS, 1), 4)
    body = _bits((0b1_11 << 24) | (stored << 8) | values, 27)
    packed: list[int] = np.packbits(np.concatenate([*header, body])).tolist()
    return packed


def _bits(numbers: np.ndarray | list[int], width: int) -> np.ndarray:
    """The lowest `width` bits of each, highest first."""
    return np.unpackbits(np.array(numbers, ">u4").view(np.uint8)).reshape(-1, 32)[:, -width:].ravel()
