"""Decoded samples of any type and any number of bands, as 8-bit RGB."""

import math
from collections.abc import Iterator

import numpy as np
from PIL import Image

from freesam.errors import FreesamError

BLOCK = 1 << 20  # pixels worked on at a time, so that no temporary is as large as the image


def to_rgb(
    samples: np.ndarray,
    bands: tuple[int, ...] | None,
    *,
    alpha: int | None = None,
    premultiplied: bool = False,
    no_data: float | None = None,
) -> np.ndarray:
    """H x W x bands as H x W x 3 uint8. `alpha` is that band's index; chosen `bands` are taken without it."""
    count = samples.shape[2]
    if bands is None:
        colour = samples[..., : 3 if (alpha or count) >= 3 else 1]
    elif max(bands) > count:
        raise FreesamError(f"no band {max(bands)}: the image has only {count} band{'s' * (count != 1)}")
    else:
        colour, alpha = samples[..., [band - 1 for band in bands]], None
    pixels = colour if colour.dtype == np.uint8 else stretch(colour, no_data)
    if pixels.shape[2] == 1:
        pixels = np.repeat(pixels, 3, axis=2)
    pixels = np.require(pixels, requirements=["C", "W"])
    if alpha is not None:
        if np.may_share_memory(pixels, samples):  # a single pixel's colours are contiguous
            pixels = pixels.copy()
        for rows in row_blocks(*pixels.shape[:2]):
            layer = np.dstack([pixels[rows], _opacity(samples[rows, :, alpha])])
            image = Image.frombytes("RGBa" if premultiplied else "RGBA", layer.shape[1::-1], layer.tobytes())
            pixels[rows] = np.asarray(over_white(image))
    return pixels


def over_white(image: Image.Image) -> Image.Image:
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")


def stretch(samples: np.ndarray, no_data: float | None = None) -> np.ndarray:
    """uint8, linear from the lowest to the highest finite sample that is not `no_data`.

    NaN, `no_data` and a constant image become 0.
    """
    if samples.dtype.kind not in "buif":
        raise FreesamError(f"samples of type {samples.dtype} cannot be converted to an RGB image")
    if no_data is not None and samples.dtype.kind == "f":
        with np.errstate(over="ignore"):
            no_data = float(samples.dtype.type(no_data))  # the tag is text, with more digits than a sample
    low, high = _span(samples, no_data)
    table = None
    if samples.dtype.kind in "ui" and samples.itemsize == 2:
        # In bit-pattern order, so that a negative sample indexes its level from the end.
        every = np.arange(1 << 16, dtype=np.uint16).view(f"{samples.dtype.kind}2")
        table = _levels(every, low, high, no_data)
    result = np.empty(samples.shape, np.uint8)
    for rows in row_blocks(*samples.shape[:2]):
        result[rows] = _levels(samples[rows], low, high, no_data) if table is None else table[samples[rows]]
    return result


def upright(samples: np.ndarray, orientation: object) -> np.ndarray:
    """A view of H x W x bands, turned as an EXIF orientation says."""
    if orientation in (5, 6, 7, 8):
        samples = samples.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        samples = samples[:, ::-1]
    return samples[::-1] if orientation in (3, 4, 7, 8) else samples


def row_blocks(height: int, width: int) -> Iterator[slice]:
    step = max(1, BLOCK // max(1, width))
    return (slice(top, min(top + step, height)) for top in range(0, height, step))


def _span(samples: np.ndarray, no_data: float | None) -> tuple[float, float]:
    low, high = math.inf, -math.inf
    for rows in row_blocks(*samples.shape[:2]):
        block = samples[rows]
        if block.dtype.kind == "f":
            block = block[np.isfinite(block)]
        if no_data is not None:
            block = block[block != no_data]
        if block.size:
            low, high = min(low, float(block.min())), max(high, float(block.max()))
    return (low, high) if low <= high else (0.0, 0.0)


def _levels(samples: np.ndarray, low: float, high: float, no_data: float | None) -> np.ndarray:
    with np.errstate(invalid="ignore"):  # a signalling NaN
        values = samples.astype(np.float64)
    values[np.isnan(values)] = low
    if no_data is not None:
        values[values == no_data] = low
    np.clip(values, low, high, out=values)  # moves only the infinities
    # A power of two changes no rounding, and keeps the span of any two doubles and its inverse finite.
    shift = -math.frexp(max(abs(low), abs(high)))[1]
    low, high = math.ldexp(low, shift), math.ldexp(high, shift)
    return np.rint((np.ldexp(values, shift) - low) * (255 / ((high - low) or 1))).astype(np.uint8)


def _opacity(alpha: np.ndarray) -> np.ndarray:
    if alpha.dtype.kind == "f":
        return np.rint(np.clip(np.nan_to_num(alpha), 0, 1) * 255).astype(np.uint8)
    return (np.maximum(alpha, 0) >> (int(np.iinfo(alpha.dtype).max).bit_length() - 8)).astype(np.uint8)
