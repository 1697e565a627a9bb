"""Which range of samples becomes the 256 levels."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from freesam.errors import FreesamError
from freesam.io.images.outliers import Range, automatic_range, surveyed
from freesam.io.images.samples import Samples

Stretch = str | Sequence[float] | None


def parse_stretch(value: Stretch = None) -> str:
    """The normal form of a stretch: "auto", "minmax", percentiles such as "2,98%", or samples as "0,4095"."""
    given: Any = "auto" if value is None else value
    percent = False
    if isinstance(given, str):
        text = given.strip().lower()
        if text in ("auto", "minmax"):
            return text
        percent = text.endswith("%")
        given = [part.strip().removesuffix("%" * percent) for part in text.split(",")]
    try:
        low, high = map(float, given if isinstance(given, list | tuple | np.ndarray) else ())
    except (TypeError, ValueError, OverflowError):
        raise FreesamError(
            "stretch must be auto, minmax, two percentiles such as 2,98%, "
            f"or two sample values such as 0,4095, not {value!r}"
        ) from None
    if not -math.inf < low < high < math.inf:
        raise FreesamError(f"stretch must give two finite numbers, the lower one first, not {value!r}")
    if percent and not (low >= 0 and high <= 100):
        raise FreesamError(f"stretch must give percentiles from 0 to 100, not {value!r}")
    return ",".join(repr(end + 0.0).removesuffix(".0") for end in (low, high)) + "%" * percent


def range_of(samples: Samples, stretch: str) -> Range:
    """The samples that become 0 and 255. `stretch` is in its normal form."""
    if samples.values.dtype.kind not in "buif":
        raise FreesamError(f"samples of type {samples.values.dtype} cannot be converted to an RGB image")
    if stretch == "auto":
        return automatic_range(samples)
    if stretch == "minmax":
        return surveyed(samples)[0]
    low, high = map(float, stretch.removesuffix("%").split(","))
    if stretch.endswith("%"):
        return _percentiles(samples, low, high)
    whole = surveyed(samples)[0]
    if whole.high <= low or whole.low >= high:
        found = f"the samples run from {whole.low:g} to {whole.high:g}"
        return Range(low, high, warnings=(f"the stretch {stretch} leaves the image blank: {found}",))
    return Range(low, high)


def _percentiles(samples: Samples, *percents: float) -> Range:
    """As `numpy.percentile`, whose interpolation overflows in signed integers."""
    valid, count = np.empty(samples.values.size, samples.values.dtype.newbyteorder("=")), 0
    for block in samples.valid_blocks():
        valid[count : count + block.size] = block
        count += block.size
    if not count:
        return Range(0.0, 0.0)
    places = np.array(percents) / 100 * (count - 1)
    below, above = np.floor(places).astype(int), np.ceil(places).astype(int)
    valid[:count].partition([*below, *above])
    low, high = (valid[below] * (1 - places % 1) + valid[above] * (places % 1)).tolist()
    if valid[below[0]] < valid[above[1]]:
        return Range(low, high)
    warning = f"both percentiles of the stretch are {low:g}, so it uses the whole range"
    return surveyed(samples)[0]._replace(warnings=(warning,))
