"""Reading any image as upright 8-bit RGB: picks a decoder, and turns its failures into clear errors."""

import os
import stat
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from numbers import Integral
from types import ModuleType
from typing import BinaryIO

import numpy as np
from PIL import Image, UnidentifiedImageError

from freesam.errors import FreesamError, first_line
from freesam.io.images import gdal, heic, pillow, signatures, single, tiff
from freesam.io.images.arrays import from_array
from freesam.io.images.quiet import quiet
from freesam.io.images.raster import Picture, to_picture
from freesam.io.images.request import MAX_PIXELS, Request
from freesam.io.images.stretch import Stretch
from freesam.io.images.stretch import parse_stretch as parse_stretch

ImageLike = np.ndarray | Image.Image | str | os.PathLike[str]
_BUFFER = 1 << 18  # each system call passes the GIL to another thread, which slows a job


def read_image(
    path: str | os.PathLike[str],
    *,
    page: int = 0,
    bands: Sequence[int] | None = None,
    max_pixels: int | None = None,
    stretch: Stretch = "auto",
) -> np.ndarray:
    """Read an image file as an upright H x W x 3 uint8 RGB array. Transparent pixels are laid over white.

    page: of a TIFF or a HEIC, from 0.
    bands: three for red, green and blue, or one for grey, from 1. By default the first three. In an OME or
        ImageJ TIFF they are its channels, and a page is then one slice and time point.
    max_pixels: a larger image is refused before it is decoded. By default 2 ** 30.
    stretch: which samples become 0 and 255. "minmax" takes the lowest and the highest, "2,98%" two
        percentiles, and a pair of numbers those values. "auto" leaves 8-bit samples as they are. For others
        it is "minmax", except that it leaves out outliers and fill values that would ruin the contrast, and
        warns that it did.
    """
    return _pixels(read_picture(path, page=page, bands=bands, max_pixels=max_pixels, stretch=stretch))


def read_picture(
    path: str | os.PathLike[str],
    *,
    page: int = 0,
    bands: Sequence[int] | None = None,
    max_pixels: int | None = None,
    stretch: Stretch = "auto",
) -> Picture:
    """What `read_image` returns, with its no-data, and with its warnings returned instead of raised."""
    with _opened(path) as (file, decoder):
        request = _request(page, bands, max_pixels)._replace(stretch=parse_stretch(stretch))
        if not page:
            request = request._replace(no_data=gdal.no_data_beside(path))
        picture = to_picture(tiff.with_mask_beside(decoder.read(file, request), path, request), request)
    return picture._replace(warnings=tuple(f"{path}: {text}" for text in picture.warnings))


def count_pages(path: str | os.PathLike[str], bands: Sequence[int] | None = None) -> int:
    """How many pages a file has when it is read with these bands, from its headers."""
    with _opened(path) as (file, decoder):
        return int(decoder.count(file, _request(0, bands, None)))


def decoded_bytes(
    path: str | os.PathLike[str],
    page: int = 0,
    bands: Sequence[int] | None = None,
    max_pixels: int | None = None,
) -> int:
    """About how large a page is once decoded, from its headers. 0 if those cannot be read."""
    try:
        with _opened(path) as (file, decoder):
            return int(decoder.decoded_bytes(file, _request(page, bands, max_pixels)))
    except FreesamError:
        return 0


def as_array(image: ImageLike) -> np.ndarray:
    """H x W x 3 uint8 from a path, a PIL image, or an array that `from_array` takes."""
    return _pixels(as_picture(image))


def as_picture(image: ImageLike) -> Picture:
    if isinstance(image, str | os.PathLike):
        return read_picture(image)
    if isinstance(image, Image.Image):
        return to_picture(pillow.raster_of(image, Request()), Request())
    if not isinstance(image, np.ndarray):
        raise FreesamError(f"image must be a NumPy array, a PIL image or a path, not {type(image).__name__}")
    return from_array(image)


def _pixels(picture: Picture) -> np.ndarray:
    for text in picture.warnings:
        warnings.warn(text, stacklevel=3)
    return picture.pixels


@contextmanager
def _opened(path: str | os.PathLike[str]) -> Iterator[tuple[BinaryIO, ModuleType]]:
    """The file, and the module that reads it. Any error inside becomes one line that starts with the path."""
    try:
        mode = os.stat(path).st_mode
        if not stat.S_ISREG(mode):  # opening a pipe would wait for a writer
            kind = "a folder" if stat.S_ISDIR(mode) else "a pipe or a device"
            raise FreesamError(f"not an image file, but {kind}")
        with open(path, "rb", buffering=_BUFFER) as file, quiet():
            head = file.read(signatures.HEAD)
            if not head:
                raise FreesamError("not an image: the file is empty")
            file.seek(0)
            yield file, tiff if tiff.accepts(head) else heic if heic.accepts(head) else single
    except FreesamError as error:
        raise FreesamError(f"{path}: {error}") from error.__cause__
    except UnidentifiedImageError as error:
        raise FreesamError(f"{path}: {signatures.why_unreadable(head)}") from error
    except MemoryError as error:
        raise FreesamError(f"{path}: not enough memory to read the image") from error
    except Exception as error:  # on a damaged file, decoders raise nearly every kind
        raise FreesamError(f"{path}: cannot read the image: {first_line(error)}") from error


def _request(page: int, bands: Sequence[int] | None, max_pixels: int | None) -> Request:
    if not _whole(page, 0):
        raise FreesamError(f"page must be a whole number from 0, not {page!r}")
    if max_pixels is not None and not (isinstance(max_pixels, Integral | float) and max_pixels >= 1):
        raise FreesamError(f"max_pixels must be 1 or more, not {max_pixels!r}")
    if bands is not None:
        listed = isinstance(bands, Sequence | np.ndarray) and len(bands) in (1, 3)
        if not (listed and all(_whole(band, 1) for band in bands)):
            raise FreesamError(f"bands must list one or three whole numbers from 1, not {bands!r}")
        bands = tuple(map(int, bands))
    return Request(int(page), bands, max_pixels or MAX_PIXELS)


def _whole(value: object, least: int) -> bool:
    return isinstance(value, Integral) and int(value) >= least
