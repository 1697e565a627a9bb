"""Which range of samples becomes the 256 levels."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from freesam.errors import FreesamError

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
