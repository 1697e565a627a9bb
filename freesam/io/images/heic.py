"""HEIC through libheif, which also applies the file's rotation, mirroring and cropping.

A HEIC's EXIF orientation only repeats those, so it is not applied.
"""

from contextlib import suppress
from importlib import import_module
from typing import Any, BinaryIO

import numpy as np

from freesam.errors import FreesamError
from freesam.io.images.request import Request
from freesam.io.images.samples import to_rgb

SUFFIXES = (".heic", ".heics", ".heif", ".heifs", ".hif")
_BRANDS = {b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1"}


def accepts(head: bytes) -> bool:
    if head[4:8] != b"ftyp":
        return False
    brands = head[8 : int.from_bytes(head[:4])]
    return brands[:4] in _BRANDS and b"avif" not in brands and b"avis" not in brands


def count(file: BinaryIO) -> int:
    return len(_open(file))


def read(file: BinaryIO, request: Request) -> tuple[np.ndarray, int]:
    images = _open(file)
    request.check_page(len(images))
    primary_first = sorted(range(len(images)), key=lambda index: index != images.primary_index)
    image = images[primary_first[request.page]]
    request.check_size(*image.size)
    samples = np.atleast_3d(np.array(image))[:, : image.size[0]]
    alpha = samples.shape[2] - 1 if image.has_alpha else None
    return to_rgb(samples, request.bands, alpha=alpha, premultiplied=image.premultiplied_alpha), len(images)


def _open(file: BinaryIO) -> Any:
    for name in ("pi_heif", "pillow_heif"):  # one library: the first is built without the GPL encoder
        with suppress(ImportError):
            return import_module(name).open_heif(file, convert_hdr_to_8bit=True)
    raise FreesamError("reading HEIC needs an extra: pip install 'freesam[heic]'")
