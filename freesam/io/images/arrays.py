"""A caller's array as H x W x 3 uint8."""

import numpy as np

from freesam.errors import FreesamError
from freesam.io.images.raster import Picture, Raster, to_picture
from freesam.io.images.request import Request
from freesam.io.images.samples import row_blocks

_CHANNELS = (1, 3, 4)


def from_array(image: np.ndarray) -> Picture:
    """Grey is repeated and alpha is composited over white, as for a file. The channel order is kept.

    The array is never written to. One that is H x W x 3 uint8 already is not copied.
    """
    _require_layout(image.shape)
    samples = np.atleast_3d(np.asarray(image))
    if samples.dtype.kind == "f":
        samples = _from_floats(samples)
    elif samples.dtype != np.uint8:
        raise FreesamError(
            f"image must be uint8, or floats from 0 to 1, not {image.dtype}, whose range is unknown: "
            "scale it to one of those"
        )
    if samples.shape[2] == 3:
        return Picture(samples)
    picture = to_picture(Raster(samples, 3 if samples.shape[2] == 4 else None), Request())
    return picture._replace(warnings=())  # they advise options that only files have


def _require_layout(shape: tuple[int, ...]) -> None:
    if 0 in shape:
        raise FreesamError(f"image has no pixels: its shape is {shape}")
    if len(shape) == 2 or (len(shape) == 3 and shape[2] in _CHANNELS):
        return
    advice = ""
    if len(shape) == 3 and shape[0] in _CHANNELS:
        advice = ": if its channels come first, pass image.transpose(1, 2, 0)"
    elif len(shape) == 4:
        advice = ": pass one image of a batch at a time"
    raise FreesamError(f"image must be H x W, or H x W x 1, 3 or 4 channels, not of shape {shape}{advice}")


def _from_floats(samples: np.ndarray) -> np.ndarray:
    """As torchvision's `to_pil_image`, which segment-anything calls: times 255 in the array's own precision,
    then truncated. Values slightly outside 0 to 1, as after resizing, pass if they give 0 or 255."""
    ends = np.array([samples.min(), samples.max()])
    if not np.isfinite(ends).all():
        raise FreesamError("image holds NaN or infinity")
    with np.errstate(over="ignore"):
        low, high = ends * 255
    if low <= -1 or high >= 256:
        advice = "divide it by 255, or convert it to uint8" if ends[0] >= 0 and 2 < ends[1] < 256 else None
        raise FreesamError(
            f"an image of floats must lie from 0 to 1, and this one is from {ends[0]:g} to {ends[1]:g}: "
            f"{advice or 'scale or clip it, and do not normalize it'}"
        )
    pixels = np.empty(samples.shape, np.uint8)
    for rows in row_blocks(*samples.shape[:2]):
        pixels[rows] = samples[rows] * 255
    return pixels
