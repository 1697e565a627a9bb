"""Reading a file of one page: any format but TIFF and HEIC."""

import io
from contextlib import suppress
from typing import BinaryIO

import numpy as np

from freesam.errors import FreesamError, first_line
from freesam.io.images import deep, gdal, jpeg, pillow, png
from freesam.io.images.raster import Raster
from freesam.io.images.request import EXTRA, Request


def count(file: BinaryIO, request: Request) -> int:
    return 1


def decoded_bytes(file: BinaryIO, request: Request) -> int:
    if (head := file.read(32)).startswith(png.SIGNATURE):
        return png.decoded_bytes(head)
    if head.startswith(jpeg.START) and (size := jpeg.decoded_bytes(head + file.read(deep.HEADERS))):
        return size
    if found := deep.open_deep(file):
        return found.width * found.height * max(3, found.pixel_bytes)
    return pillow.decoded_bytes(file, request)


def read(file: BinaryIO, request: Request) -> Raster:
    request.check_page(1)
    try:
        raster = _decode(file, request)
    except (OSError, ValueError, RuntimeError) as error:
        if isinstance(error, FreesamError) or (mended := _mended(file, request)) is None:
            raise
        raster = mended
    if raster.orientation == 1 and (masked := gdal.jpeg_mask(file, *raster.samples.shape[:2])) is not None:
        return raster.with_mask(masked)
    return raster


def _decode(file: BinaryIO, request: Request) -> Raster:
    if (found := deep.open_deep(file)) is None:
        raster = pillow.read(file, request)
        if request.stretch == "auto" or not deep.is_deep_avif(file):
            return raster
        # Pillow has scaled it as a viewer does, but a stretch applies to the samples themselves.
        found = deep.open_avif(file, raster)
    request.check_size(found.width, found.height)
    try:
        return found.decode()._replace(no_data=request.no_data)
    except (ImportError, NotImplementedError) as error:
        return _shallow(file, request, error)


def _mended(file: BinaryIO, request: Request) -> Raster | None:
    """A file that its decoder refused, if only metadata or a missing end marker was the reason."""
    file.seek(0)
    head = file.read(8)
    with suppress(OSError, RuntimeError):
        if head == png.SIGNATURE:
            return _decode(io.BytesIO(png.without_metadata(file)), request)
        if head.startswith(deep.JPEG_2000):  # whose decoder notices if more is missing
            return _decode(io.BytesIO((head + file.read()).removesuffix(b"\xff") + jpeg.END), request)
        if head.startswith(jpeg.START) and jpeg.has_every_scan(data := head + file.read()):
            raster = _decode(io.BytesIO(data + jpeg.END), request)
            if np.array_equal(raster.samples, _decode(io.BytesIO(jpeg.with_noise(data)), request).samples):
                return raster
    return None


def _shallow(file: BinaryIO, request: Request, error: Exception) -> Raster:
    """What Pillow makes of a file that imagecodecs is not there to decode, or cannot."""
    reason = f"needs {EXTRA}" if isinstance(error, ImportError) else f"is not supported ({first_line(error)})"
    try:
        raster = pillow.read(file, request._replace(no_data=()))
    except OSError:
        raise FreesamError(f"reading this kind of image {reason}") from error
    return raster._replace(warnings=(f"its samples are rescaled: reading them as they are stored {reason}",))
