"""Where GDAL records no-data: in a TIFF's tags, after the end of a JPEG, and in files beside the image."""

import math
import os
import re
import zlib
from collections.abc import Mapping
from contextlib import suppress
from typing import BinaryIO
from xml.etree import ElementTree

import numpy as np

from freesam.errors import FreesamError
from freesam.io.images import jpeg

_METADATA, _NODATA = 42112, 42113


def tagged_no_data(tags: Mapping[int, object]) -> tuple[float, ...]:
    """The value that is no-data in any band, if there is one."""
    return (_number(str(tags[_NODATA])),) if _NODATA in tags else ()


def no_data_colour(tags: Mapping[int, object]) -> tuple[float, ...]:
    """NODATA_VALUES, if it is set: a pixel is no-data where every band has its value."""
    item = re.search(r'<Item name="NODATA_VALUES">([^<]*)<', str(tags.get(_METADATA, "")))
    return tuple(map(_number, item[1].split())) if item else ()


def no_data_beside(path: str | os.PathLike[str]) -> tuple[float, ...]:
    """Each band's no-data value in the image's .aux.xml, or none. NaN for a band without one."""
    if (sidecar := beside(path, ".aux.xml")) is None:
        return ()
    try:
        bands = ElementTree.parse(sidecar).iterfind("PAMRasterBand[@band][NoDataValue]")
    except (OSError, ElementTree.ParseError) as error:
        raise FreesamError(f"cannot read {os.path.basename(sidecar)}, which may set its no-data") from error
    found = {band.attrib["band"]: _number(band.findtext("NoDataValue", "")) for band in bands}
    return tuple(found.get(str(band + 1), math.nan) for band in range(max(map(int, found), default=0)))


def jpeg_mask(file: BinaryIO, height: int, width: int) -> np.ndarray | None:
    """H x W bool, true for no-data, if the file is a JPEG that ends with a deflated bitmap and its offset."""
    size = file.seek(0, os.SEEK_END)
    file.seek(max(size - 4, 0))
    start = int.from_bytes(file.read(4), "little")
    if not 2 < start < size - 4:
        return None
    file.seek(start - 2)
    if file.read(2) != jpeg.END:
        return None
    with suppress(zlib.error, ValueError):  # something else follows the image
        packed = np.frombuffer(
            zlib.decompressobj().decompress(file.read(), -(-height * width // 8)), np.uint8
        )
        return np.unpackbits(packed, bitorder="little")[: height * width].reshape(height, width) == 0
    return None


def beside(path: str | os.PathLike[str], suffix: str) -> str | None:
    sidecar = os.fsdecode(path) + suffix
    return sidecar if os.path.isfile(sidecar) and os.path.getsize(sidecar) else None


def _number(text: str) -> float:
    try:
        return float(text.strip("\0").replace(",", "."))
    except ValueError:  # such as Windows's 1.#QNAN
        return math.nan
