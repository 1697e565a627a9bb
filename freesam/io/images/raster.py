"""What every decoder returns, and its conversion to 8-bit RGB."""

from typing import NamedTuple

import numpy as np

from freesam.io.images.alpha import looks_like_data, opacity, over_white
from freesam.io.images.request import Request
from freesam.io.images.samples import Samples, either
from freesam.io.images.stretch import range_of

_ALPHA_OR_DATA = (
    "the band that is marked as alpha makes most of the image partly transparent; if it holds data such as "
    "near-infrared, use --bands 1,2,3 (bands=(1, 2, 3))"
)


class Raster(NamedTuple):
    """A page's samples, and what its file says about them."""

    samples: np.ndarray  # upright, H x W x bands, of any type
    alpha: int | None = None  # that band's index
    premultiplied: bool = False
    bits: int | None = None  # per sample, if the file states it
    white_is_zero: bool = False
    no_data: tuple[float, ...] = ()  # a value for each band, or one for all, or none
    masked: np.ndarray | None = None  # H x W bool: pixels that hold no data, whatever their samples
    has_mask: bool = False  # whether a mask band says so, which overrules `no_data` as in GDAL
    orientation: object = 1  # the EXIF orientation that was applied
    aerial: bool = False  # whether the format is usual for images with a near-infrared band
    bands_are_chosen: bool = False  # whether only the bands that were asked for are here, in that order
    pages: int = 1  # of the file
    warnings: tuple[str, ...] = ()

    def with_mask(self, masked: np.ndarray) -> "Raster":
        """With the pixels that a mask band hides, which may hold anything. They become black."""
        if self.samples.dtype == np.uint8:  # others do in the stretch
            self.samples[masked] = 0
        return self._replace(masked=either(self.masked, masked), has_mask=True)


class Picture(NamedTuple):
    pixels: np.ndarray  # H x W x 3 uint8
    no_data: np.ndarray | None = None  # H x W bool, or None if every pixel holds data
    pages: int = 1  # of its file
    warnings: tuple[str, ...] = ()
    is_as_stored: bool = False  # whether a reader that turns, stretches and blends nothing gets these pixels


def to_picture(raster: Raster, request: Request) -> Picture:
    samples, warnings = _chosen(raster, request), raster.warnings
    no_data = (samples._replace(no_data=()) if raster.has_mask else samples).empty_pixels()
    if is_raw := samples.values.dtype == np.uint8 and request.stretch == "auto":
        pixels = samples.values
    else:
        found = range_of(samples, request.stretch)
        pixels = samples.levels(found.low, found.high)
        no_data, warnings = either(no_data, found.filled), warnings + found.warnings
    if raster.white_is_zero:
        pixels = np.invert(pixels)
    if raster.alpha is not None and request.bands is None:
        alpha = opacity(raster.samples[..., raster.alpha], raster.bits)
        if pixels.shape[2] == 3 and not raster.premultiplied and looks_like_data(alpha, raster.aerial):
            warnings += (_ALPHA_OR_DATA,)
        pixels = over_white(pixels, alpha, raster.premultiplied)
    elif pixels.shape[2] == 1:
        pixels = np.concatenate([pixels] * 3, axis=2)
    if no_data is not None and no_data.all():
        warnings += ("every pixel is no-data or transparent",)
    is_changed = raster.orientation in range(2, 9) or raster.alpha is not None or raster.has_mask
    is_as_stored = is_raw and not (is_changed or request.bands)
    pixels = np.require(pixels, requirements=["C", "W"])
    return Picture(pixels, no_data, raster.pages, warnings, is_as_stored)


def _chosen(raster: Raster, request: Request) -> Samples:
    stored, masked, count = raster.samples, raster.masked, raster.samples.shape[2]
    if raster.bands_are_chosen:
        return Samples(stored, masked=masked)
    request.check_bands(count)
    if request.bands is None:
        bands = list(range(3 if (raster.alpha or count) >= 3 else 1))
        values = stored[..., : len(bands)]
    else:
        bands = [band - 1 for band in request.bands]
        values = stored[..., bands]
    if raster.alpha is not None and request.bands is None:
        masked = either(masked, ~(stored[..., raster.alpha] > 0))
    elif raster.alpha is not None:  # it may be data, so only the blank margin that GDAL writes is no-data
        masked = either(masked, Samples(stored, (0,) * count).empty_pixels())
    no_data = raster.no_data * count if len(raster.no_data) == 1 else raster.no_data + (np.nan,) * count
    return Samples(values, tuple(no_data[band] for band in bands) if raster.no_data else (), masked)
