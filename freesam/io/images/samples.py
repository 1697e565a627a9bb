"""Arrays of samples, worked on in blocks of rows so that no temporary is as large as the image."""

import math
from collections.abc import Iterator
from functools import reduce
from typing import NamedTuple

import numpy as np

BLOCK = 1 << 20  # pixels
_TOLERANCE = 2.0**-21  # GDAL's, relative, when it compares a float with the no-data value


class Samples(NamedTuple):
    """The bands that make the picture, and which of their samples hold no data."""

    values: np.ndarray  # H x W x bands
    no_data: tuple[float, ...] = ()  # a value for each band, or none
    masked: np.ndarray | None = None  # H x W bool

    def valid_blocks(self) -> Iterator[np.ndarray]:
        """The finite samples that hold data, as flat arrays that are not empty."""
        for rows in row_blocks(*self.values.shape[:2]):
            block, valid = self.values[rows], self.valid(rows)
            if (block := block.ravel() if valid.all() else block[valid]).size:
                yield block

    def valid(self, rows: slice) -> np.ndarray:
        """Whether each sample of these rows is finite and holds data."""
        valid = np.isfinite(self.values[rows])
        return valid & ~self._empty(rows) if self.no_data or self.masked is not None else valid

    def empty_pixels(self) -> np.ndarray | None:
        """H x W bool: where no band holds data. None if there is no such pixel."""
        if not self.no_data and self.values.dtype.kind != "f":
            return self.masked if self.masked is not None and self.masked.any() else None
        result = np.zeros(self.values.shape[:2], bool)
        for rows in row_blocks(*self.values.shape[:2]):
            if (empty := self._empty(rows)).any():
                result[rows] = reduce(np.logical_and, np.moveaxis(empty, 2, 0))  # faster than `all`
        return result if result.any() else None

    def levels(self, low: float, high: float) -> np.ndarray:
        """uint8, linear from `low` to `high`. Samples without data become 0, as all do if those are equal."""
        dtype, table = self.values.dtype, None
        if dtype.kind in "ui" and dtype.itemsize <= 2:
            # In bit-pattern order, so that a negative sample indexes its level from the end.
            every = np.arange(256**dtype.itemsize).astype(f"{dtype.kind}{dtype.itemsize}")
            table = _levels(every, low, high)
        result = np.empty(self.values.shape, np.uint8)
        for rows in row_blocks(*self.values.shape[:2]):
            result[rows] = (
                _levels(self.values[rows], low, high) if table is None else table[self.values[rows]]
            )
            if self.no_data or self.masked is not None:
                result[rows] *= ~self._empty(rows)
        return result

    def _empty(self, rows: slice) -> np.ndarray:
        values = self.values[rows]
        if len(set(self.no_data)) > 1:
            empty = np.dstack([_equals(values[..., band], value) for band, value in enumerate(self.no_data)])
        else:
            empty = _equals(values, self.no_data[0]) if self.no_data else np.zeros(values.shape, bool)
        if values.dtype.kind == "f":
            empty |= np.isnan(values)
        if self.masked is not None:
            for band in np.moveaxis(empty, 2, 0):
                band |= self.masked[rows]
        return empty


def either(one: np.ndarray | None, other: np.ndarray | None) -> np.ndarray | None:
    """The union of two bool arrays, where None is an empty one."""
    return other if one is None else one if other is None else one | other


def upright(samples: np.ndarray, orientation: object) -> np.ndarray:
    """A view of H x W x bands, turned as an EXIF orientation says."""
    if orientation in (5, 6, 7, 8):
        samples = samples.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        samples = samples[:, ::-1]
    return samples[::-1] if orientation in (3, 4, 7, 8) else samples


def row_blocks(height: int, width: int) -> Iterator[slice]:
    step = max(1, BLOCK // max(1, width))
    return (slice(top, min(top + step, height)) for top in range(0, height, step))


def _equals(values: np.ndarray, no_data: float) -> np.ndarray:
    if values.dtype.kind != "f":
        return values == (int(no_data) if abs(no_data) < 2**53 and no_data % 1 == 0 else no_data)
    with np.errstate(over="ignore", invalid="ignore"):
        low, high = sorted(values.dtype.type(no_data * (1 + sign * _TOLERANCE)) for sign in (-1, 1))
        return (values >= low) & (values <= high)


def _levels(samples: np.ndarray, low: float, high: float) -> np.ndarray:
    with np.errstate(invalid="ignore"):  # a signalling NaN
        values = samples.astype(np.float64)
    values[np.isnan(values)] = low
    np.clip(values, low, high, out=values)
    # A power of two changes no rounding, and keeps the span of any two doubles and its inverse finite.
    shift = -math.frexp(max(abs(low), abs(high)))[1]
    low, high = math.ldexp(low, shift), math.ldexp(high, shift)
    return np.rint((np.ldexp(values, shift) - low) * (255 / ((high - low) or 1))).astype(np.uint8)
