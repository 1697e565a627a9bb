"""An image whose values number the objects in it."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from freesam.errors import FreesamError, first_line, prefixed
from freesam.io.images.quiet import quiet

_LOSSLESS = "PNG", "TIFF", "BMP", "GIF"


def read_masks(path: Path) -> dict[int, np.ndarray]:
    """An H x W bool mask for each value but 0. A mask of only 0 and 255 is object 1."""
    with prefixed(path):
        values = _values(path)
        numbers = np.unique(values[values != 0]).tolist()
        if not numbers:
            raise FreesamError("the mask is empty: all its pixels are 0")
    return {1: values != 0} if numbers == [255] else {number: values == number for number in numbers}


def _values(path: Path) -> np.ndarray:
    """The stored numbers, which `read_image` would turn into colours."""
    if not path.is_file():
        raise FreesamError("the mask is not a file")
    try:
        with quiet(), Image.open(path, formats=(*_LOSSLESS, "JPEG")) as image:
            kind, mode, values = image.format, image.mode, np.asarray(ImageOps.exif_transpose(image))
    except Exception as error:  # on a damaged file, decoders raise nearly every kind
        raise FreesamError(f"cannot read the mask as PNG, TIFF, BMP or GIF: {first_line(error)}") from error
    if kind not in _LOSSLESS:
        raise FreesamError("a JPEG does not keep a mask's values: save the mask as PNG")
    if values.ndim == 3:
        if mode.endswith("A"):
            values = values[..., :-1] * (values[..., -1:] > 0)
        if (values != values[..., :1]).any():
            raise FreesamError("the mask is in colour: give a grey or palette image of object numbers")
        values = values[..., 0]
    if values.dtype.kind == "f" or values.min() < 0:
        raise FreesamError("a mask's values must be whole numbers from 0")
    return (values != 0).astype(np.uint8) if values.dtype == bool else values
