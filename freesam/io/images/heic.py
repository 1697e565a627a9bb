"""HEIC through libheif, which also applies the file's rotation, mirroring and cropping.

A HEIC's EXIF orientation only repeats those, so it is not applied.
"""

from contextlib import suppress
from importlib import import_module
from typing import Any, BinaryIO

import numpy as np

from freesam.errors import FreesamError
from freesam.io.images.raster import Raster
from freesam.io.images.request import Request

SUFFIXES = (".heic", ".heics", ".heif", ".heifs", ".hif")
_BRANDS = {b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1"}


def accepts(head: bytes) -> bool:
    if head[4:8] != b"ftyp":
        return False
    brands = head[8 : int.from_bytes(head[:4])]
    return brands[:4] in _BRANDS and b"avif" not in brands and b"avis" not in brands


def count(file: BinaryIO, request: Request) -> int:
    return len(_open(file))


def decoded_bytes(file: BinaryIO, request: Request) -> int:
    width, height = _page(_open(file), request).size
    return int(4 * width * height)


def read(file: BinaryIO, request: Request) -> Raster:
    images = _open(file, deep=request.stretch != "auto")
    image = _page(images, request)
    request.check_size(*image.size)
    samples = np.atleast_3d(np.array(image))[:, : image.size[0]]
    alpha = samples.shape[2] - 1 if image.has_alpha else None
    bits = image.info["bit_depth"]
    return Raster(samples, alpha, image.premultiplied_alpha, bits, no_data=request.no_data, pages=len(images))


def _page(images: Any, request: Request) -> Any:
    request.check_page(len(images))
    primary_first = sorted(range(len(images)), key=lambda index: index != images.primary_index)
    return images[primary_first[request.page]]


def _open(file: BinaryIO, deep: bool = False) -> Any:
    for name in ("pi_heif", "pillow_heif"):  # one library: the first is built without the GPL encoder
        with suppress(ImportError):
            return import_module(name).open_heif(file, convert_hdr_to_8bit=not deep, hdr_to_16bit=False)
    raise FreesamError("reading HEIC needs an extra: pip install 'freesam[heic]'")
