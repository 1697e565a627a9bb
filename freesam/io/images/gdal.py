"""Where GDAL records no-data: in a TIFF's tags, after the end of a JPEG, and in files beside the image."""

import math
import os
import re
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np

from freesam.io.images import jpeg

_METADATA, _NODATA = 42112, 42113
_BAND_NO_DATA = re.compile(
    r'<PAMRasterBand band="(\d{1,5})"(?:(?!<PAMRasterBand).)*?<NoDataValue[^>]*>([^<]*)', re.S
)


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
    # Not by an XML parser: as GDAL does, this accepts text in any encoding.
    text = Path(sidecar).read_text("latin-1")
    found = {int(band): _number(value) for band, value in _BAND_NO_DATA.findall(text)}
    return tuple(found.get(band + 1, math.nan) for band in range(max(found, default=0)))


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
