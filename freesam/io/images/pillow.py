"""What Pillow decodes: JPEG, PNG, WebP, AVIF, ordinary TIFF and the rest of its formats."""

import re
import sys
import threading
from typing import Any, BinaryIO

import numpy as np
from PIL import ExifTags, Image

from freesam.errors import FreesamError
from freesam.io.images.raster import Raster
from freesam.io.images.request import Request
from freesam.io.images.samples import BLOCK, row_blocks

_TURNS: dict[object, Image.Transpose] = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# Pillow hands EPS to Ghostscript, WMF to Windows, and what an IPTC file wraps to any of its decoders. It
# only recognises the others.
_NOT_RASTER = {"EPS", "WMF", "IPTC", "BUFR", "GRIB", "HDF5", "MPEG"}
_limit_lock = threading.Lock()


def raster_formats() -> list[str]:
    """Pillow's names of the formats that it may decode."""
    Image.preinit()  # so that the common ones are tried first
    Image.init()
    return [name for name in Image.ID if name not in _NOT_RASTER]


def read(file: BinaryIO, request: Request) -> Raster:
    with _open(file, request) as image:
        request.check_size(*image.size)
        if not is_deep(image):
            return raster_of(image, request)
        key = image.info.get("transparency")
        raster = _keyed(deep_samples(image, _open(file, request)), key, request)
        return raster._replace(orientation=orientation_of(image))


def decoded_bytes(file: BinaryIO, request: Request) -> int:
    image = _open(file, request)
    return image.width * image.height * (8 if is_deep(image) else 3 if image.mode == "RGB" else 4)


def raster_of(image: Image.Image, request: Request) -> Raster:
    if image.format in _NOT_RASTER and getattr(image, "tile", None):  # a caller's, and not yet decoded
        raise FreesamError(f"freesam does not decode {image.format} files: convert the image to PNG first")
    orientation = orientation_of(image)
    image, no_data, masked = _turned(image, orientation), request.no_data, None
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion would clip these at 255
        raster = _keyed(pixels(image)[..., None], image.info.get("transparency"), request)
        return raster._replace(orientation=orientation)
    if image.mode in ("P", "PA") and no_data:  # it is an index, not a colour
        masked = np.atleast_3d(pixels(image))[..., 0] == no_data[0]
        no_data = ()
    colours = "L" if image.mode in ("1", "L", "LA") and request.bands is not None else "RGB"
    mode = colours + "A" * image.has_transparency_data
    samples = np.atleast_3d(pixels(image if image.mode == mode else image.convert(mode)))
    alpha = len(colours) if mode != colours else None
    aerial = image.format == "JPEG2000"
    return Raster(samples, alpha, no_data=no_data, masked=masked, orientation=orientation, aerial=aerial)


def pixels(image: Image.Image) -> np.ndarray:
    """A writeable array. Pillow's conversion makes two copies, so a large image is converted in blocks."""
    width, height = image.size
    if width * height <= 4 * BLOCK:
        return np.array(image)
    corner = np.asarray(image.crop((0, 0, 1, 1)))
    result = np.empty((height, width, *corner.shape[2:]), corner.dtype)
    for rows in row_blocks(height, width):
        # Not `crop`, which is subject to Pillow's pixel limit.
        box = (0, rows.start, width, rows.stop)
        result[rows] = np.asarray(image.resize((width, box[3] - box[1]), Image.Resampling.NEAREST, box))
    return result


def is_deep(image: Image.Image) -> bool:
    """Whether Pillow would cut the 16-bit samples of a PNG, TIFF or SGI file that is not yet loaded."""
    return _deep_layout(image) is not None


def deep_samples(image: Any, again: Any) -> np.ndarray:
    """Upright H x W x channels uint16 of an image that `is_deep`. `again` is the same file, reopened.

    Pillow keeps only the high bytes, which leaves a 12-bit camera's image almost black. Decoding a second
    time with the byte order reversed gives the low bytes.
    """
    layout = _deep_layout(image)
    assert layout is not None
    grey = layout[1] == "LA"
    big_endian = layout[2] == "B" or (layout[2] == "N" and sys.byteorder == "big")
    # Grey with alpha has no reversed layout, but read as RGBA its channels are the four bytes.
    other = {"LA": "RGBA", "L": "L;16"}.get(layout[1], f"{layout[1]};16{'L' if big_endian else 'B'}")
    again.tile = [
        t._replace(args=other if image.format == "PNG" else (other, *t.args[1:])) for t in again.tile
    ]
    low = pixels(_upright(again))
    if grey:
        return low.view(">u2")
    samples = np.left_shift(pixels(_upright(image)), 8, dtype=np.uint16)
    samples |= low
    return np.atleast_3d(samples)


def _deep_layout(image: Any) -> re.Match[str] | None:
    if image.format not in ("PNG", "TIFF", "SGI") or not image.tile:
        return None
    args = image.tile[0].args
    return re.fullmatch(r"(RGB|RGBA|RGBX|LA|L);16([BLN])", args if isinstance(args, str) else args[0])


def orientation_of(image: Image.Image) -> object:
    image.load()  # also rotates a TIFF, and removes its orientation tag
    try:
        return image.getexif().get(ExifTags.Base.Orientation, 1)
    except Exception:  # damaged EXIF: viewers show the image as it is stored
        return 1


def _keyed(samples: np.ndarray, key: Any, request: Request) -> Raster:
    """Of deep samples. `key` is the colour that stands for transparent, if there is one."""
    if key is not None and request.bands is None:
        samples = np.dstack([samples, (samples != key).any(axis=2) * np.uint8(255)])
    count = samples.shape[2]
    return Raster(samples, count - 1 if count in (2, 4) else None, no_data=request.no_data)


def _open(file: BinaryIO, request: Request) -> Image.Image:
    try:
        return Image.open(file, formats=raster_formats())
    except Image.DecompressionBombError:
        pass
    # Pillow's pixel limit is a global, so swap in ours while this one header is read.
    with _limit_lock:
        before, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, request.max_pixels
        try:
            return Image.open(file, formats=raster_formats())
        except Image.DecompressionBombError as error:
            size = re.search(r"(\d+) pixels", str(error))
            raise request.too_large(f"{int(size[1]):,} pixels" if size else "its size") from error
        finally:
            Image.MAX_IMAGE_PIXELS = before


def _upright(image: Image.Image) -> Image.Image:
    return _turned(image, orientation_of(image))


def _turned(image: Image.Image, orientation: object) -> Image.Image:
    """Not `exif_transpose`, which copies an upright image and fails on EXIF that it cannot write back."""
    turn = _TURNS.get(orientation)
    return image if turn is None else image.transpose(turn)
