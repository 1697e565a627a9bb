"""Any picture as upright 8-bit RGB."""

import os
import re
import sys

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from freesam.errors import FreesamError, first_line

ImageLike = np.ndarray | Image.Image | str | os.PathLike[str]


def read_image(path: str | os.PathLike[str]) -> np.ndarray:
    """Read an image file as an H x W x 3 uint8 RGB array, turned upright by its EXIF orientation.

    Transparent pixels are laid over white. Samples of more than 8 bits are stretched linearly, the darkest
    to 0 and the brightest to 255. Of several pages or frames, the first is read.
    """
    try:
        with Image.open(path) as image:
            deep = _deep_colour(path, image)
            return _from_pillow(image) if deep is None else deep
    except UnidentifiedImageError as error:
        raise FreesamError(f"{path}: not an image, or in a format that Pillow cannot read") from error
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        raise FreesamError(f"{path}: cannot read the image: {first_line(error)}") from error


def as_array(image: ImageLike) -> np.ndarray:
    """H x W x 3 uint8 from a path, a PIL image, or an array that is so already."""
    if isinstance(image, str | os.PathLike):
        return read_image(image)
    if isinstance(image, Image.Image):
        image = _from_pillow(image)
    if not isinstance(image, np.ndarray):
        raise FreesamError(f"image must be a NumPy array, a PIL image or a path, not {type(image).__name__}")
    if image.ndim != 3 or image.shape[2] != 3 or image.dtype != np.uint8 or image.size == 0:
        raise FreesamError(f"image must be H x W x 3 uint8, not {image.dtype} of shape {image.shape}")
    return image


def _from_pillow(image: Image.Image) -> np.ndarray:
    image = _upright(image)
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion would clip these at 255
        return np.repeat(_stretch(np.asarray(image))[..., None], 3, axis=2)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.array(image.convert("RGB"))


def _upright(image: Image.Image) -> Image.Image:
    return ImageOps.exif_transpose(image) or image


def _stretch(samples: np.ndarray) -> np.ndarray:
    """uint8 that spans the finite samples' range. NaN becomes 0, and so does a constant image."""
    values = samples.astype(np.float64)
    finite = values[np.isfinite(values)]
    low, high = (finite.min(), finite.max()) if finite.size else (0.0, 0.0)
    values = np.nan_to_num(values, copy=False, nan=low, neginf=low, posinf=high)
    return np.rint((values - low) * (255 / ((high - low) or 1))).astype(np.uint8)


def _deep_colour(path: str | os.PathLike[str], image: Image.Image) -> np.ndarray | None:
    """A PNG or TIFF with several 16-bit channels, stretched; None for any other image.

    Pillow keeps only the high byte of these, which leaves a 12-bit camera's picture almost black. Decoding
    a second time with the byte order reversed gives the low bytes.
    """
    tiles = getattr(image, "tile", None)
    if image.format not in ("PNG", "TIFF") or not tiles:
        return None
    layout = tiles[0].args if image.format == "PNG" else tiles[0].args[0]
    match = re.fullmatch(r"(RGB|RGBA|RGBX|LA);16([BLN])", layout)
    if match is None:
        return None
    grey = match[1] == "LA"
    big_endian = match[2] == "B" or (match[2] == "N" and sys.byteorder == "big")
    # Grey with alpha has no reversed layout, but read as RGBA its second channel is the low byte.
    other = "RGBA" if grey else f"{match[1]};16{'L' if big_endian else 'B'}"
    with Image.open(path) as again:
        again.tile = [
            t._replace(args=other if image.format == "PNG" else (other, *t.args[1:])) for t in tiles
        ]
        low = np.asarray(_upright(again))[..., slice(1, 2) if grey else slice(0, 3)]
    pixels = np.array(_upright(image))
    pixels[..., :3] = _stretch(pixels[..., :3].astype(np.uint16) << 8 | low)
    return _from_pillow(Image.fromarray(pixels))
