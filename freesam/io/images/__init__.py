"""Reading any image as upright 8-bit RGB: picks a decoder, and turns its failures into clear errors."""

import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from numbers import Integral
from typing import BinaryIO

import numpy as np
from PIL import Image, UnidentifiedImageError

from freesam.errors import FreesamError, first_line
from freesam.io.images import heic, pillow, tiff
from freesam.io.images.arrays import from_array
from freesam.io.images.quiet import quiet
from freesam.io.images.request import MAX_PIXELS, Request
from freesam.io.images.stretch import parse_stretch as parse_stretch

ImageLike = np.ndarray | Image.Image | str | os.PathLike[str]


def read_image(
    path: str | os.PathLike[str],
    *,
    page: int = 0,
    bands: Sequence[int] | None = None,
    max_pixels: int | None = None,
) -> np.ndarray:
    """Read an image file as an upright H x W x 3 uint8 RGB array.

    Transparent pixels are laid over white. Samples of more than 8 bits are stretched linearly, the lowest
    to 0 and the highest to 255.

    page: of a TIFF or a HEIC, from 0.
    bands: three for red, green and blue, or one for grey, from 1. By default the first three.
    max_pixels: a larger image is refused before it is decoded. By default 2 ** 30.
    """
    return read_page(path, page=page, bands=bands, max_pixels=max_pixels)[0]


def read_page(
    path: str | os.PathLike[str],
    *,
    page: int = 0,
    bands: Sequence[int] | None = None,
    max_pixels: int | None = None,
) -> tuple[np.ndarray, int]:
    """What `read_image` returns, and how many pages the file has."""
    with _opened(path) as (file, head):
        request = _request(page, bands, max_pixels)
        if tiff.accepts(head):
            return tiff.read(file, request)
        if heic.accepts(head):
            return heic.read(file, request)
        request.check_page(1)
        return pillow.read(file, request), 1


def count_pages(path: str | os.PathLike[str]) -> int:
    """How many pages a file has, from its headers: 1 unless it is a TIFF or a HEIC."""
    with _opened(path) as (file, head):
        if tiff.accepts(head):
            return tiff.count(file)
        return heic.count(file) if heic.accepts(head) else 1


def as_array(image: ImageLike) -> np.ndarray:
    """H x W x 3 uint8 from a path, a PIL image, or an array that `from_array` takes."""
    if isinstance(image, str | os.PathLike):
        return read_image(image)
    if isinstance(image, Image.Image):
        image = pillow.convert(image)
    if not isinstance(image, np.ndarray):
        raise FreesamError(f"image must be a NumPy array, a PIL image or a path, not {type(image).__name__}")
    return from_array(image)


@contextmanager
def _opened(path: str | os.PathLike[str]) -> Iterator[tuple[BinaryIO, bytes]]:
    """The file and its first bytes. Any error inside becomes one line that starts with the path."""
    try:
        mode = os.stat(path).st_mode
        if not stat.S_ISREG(mode):  # opening a pipe would wait for a writer
            kind = "a folder" if stat.S_ISDIR(mode) else "a pipe or a device"
            raise FreesamError(f"not an image file, but {kind}")
        with open(path, "rb") as file, quiet():
            head = file.read(64)
            if not head:
                raise FreesamError("not an image: the file is empty")
            file.seek(0)
            yield file, head
    except FreesamError as error:
        raise FreesamError(f"{path}: {error}") from error.__cause__
    except UnidentifiedImageError as error:
        raise FreesamError(f"{path}: not an image, or damaged, or in an unknown format") from error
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
