"""The default stretch: the whole range, unless outliers or a fill value would squeeze the other samples."""

import math
from typing import NamedTuple

import numpy as np

from freesam.io.images.samples import Samples, either, row_blocks

_FEW_LEVELS = 32
_SCATTERED, _CLUSTERED = 0.01, 0.001  # the largest share of the samples that may be outliers, at each end
_FEW_SAMPLES = 64
_SURVEYED = 1 << 14  # samples
_FILLED_BORDER = 0.1  # a value that covers this share of the image's border may be a fill value
_NINES = (9999, 99999, 999999)
_CLIPPED = (0, 32767, 65535)  # usual fill values, but also what a sensor gives at the ends of its range


class Range(NamedTuple):
    low: float
    high: float
    filled: np.ndarray | None = None  # H x W bool: the pixels of a fill value
    warnings: tuple[str, ...] = ()


class _Inliers(NamedTuple):
    low: float
    high: float
    outliers: int  # how many samples are neither among them nor fill
    are_objects: bool  # whether those form patches, as bright cells do and hot pixels do not


def automatic_range(samples: Samples) -> Range:
    whole, survey = surveyed(samples)
    fills = _possible_fills(samples, survey)
    for share in (_SCATTERED, _CLUSTERED):
        if (fence := _fence(survey, fills, whole, share)) is None:
            break
        left_out = [fill for fill in fills if not fence[0] <= fill <= fence[1]]
        inliers = _inliers(samples, fence, left_out)
        if share == _CLUSTERED or not inliers.are_objects:
            warning = _warning(inliers, left_out, whole)
            return Range(inliers.low, inliers.high, _filled(samples, left_out), (warning,))
    return whole


def surveyed(samples: Samples) -> tuple[Range, np.ndarray]:
    """The whole range, and a sorted selection of the samples that is spread evenly over the image."""
    # Multiples of the golden ratio line up with no row or column, and any first few are evenly spread too.
    places = np.arange(_SURVEYED) * ((math.sqrt(5) - 1) / 2) % 1
    low, high, parts = math.inf, -math.inf, []
    for block in samples.valid_blocks():
        low, high = min(low, float(block.min())), max(high, float(block.max()))
        parts.append(
            (block.size, block if block.size <= _SURVEYED else block[(places * block.size).astype(int)])
        )
    if not parts:
        return Range(0.0, 0.0), np.empty(0)
    total = sum(size for size, _ in parts)
    survey = np.concatenate([part[: math.ceil(_SURVEYED * size / total)] for size, part in parts])
    return Range(low, high), np.sort(survey.astype(np.float64))


def _possible_fills(samples: Samples, survey: np.ndarray) -> list[float]:
    """Of the two lowest and the two highest common values, those that are used as fill or line the border."""
    values, counts = np.unique(survey, return_counts=True)
    common = values[counts >= max(8, _CLUSTERED * len(survey))].tolist()
    outermost = sorted({*common[:2], *common[-2:]})
    return [value for value in outermost if value in _CLIPPED or _means_no_data(samples, value)]


def _means_no_data(samples: Samples, fill: float) -> bool:
    if not 0 <= fill < 2**31 - 1 or fill in _NINES:
        return True
    border = np.concatenate([samples.values[[0, -1]].ravel(), samples.values[:, [0, -1]].ravel()])
    return bool(np.mean(border == fill) >= _FILLED_BORDER)


def _fence(survey: np.ndarray, fills: list[float], whole: Range, share: float) -> tuple[float, float] | None:
    """The bounds of the samples to keep, or None if the whole range squeezes nothing."""
    fence, span = None, whole.high - whole.low
    for rest in (survey, survey[~np.isin(survey, fills)]):
        if len(rest) < _FEW_SAMPLES:
            break
        tail = round(share * len(rest))
        bulk = rest[tail : len(rest) - tail]
        low, high = float(bulk[0]), float(bulk[-1])
        levels = 255 * ((high - low) / (span or 1))
        # Flat regions that each keep a level of their own lose nothing.
        if levels < _FEW_LEVELS and len(np.unique(bulk)) > levels + 1:
            fence = low - (high - low), high + (high - low)
            kept = survey[(survey >= fence[0]) & (survey <= fence[1])]
            span = float(kept[-1]) - float(kept[0])
    return fence


def _inliers(samples: Samples, fence: tuple[float, float], fills: list[float]) -> _Inliers:
    low, high, outliers, in_patches = math.inf, -math.inf, 0, 0
    for rows in row_blocks(*samples.values.shape[:2]):
        block, valid = samples.values[rows], samples.valid(rows)
        with np.errstate(over="ignore", invalid="ignore"):
            inside = valid & (block >= fence[0]) & (block <= fence[1])
            outside = valid & ~inside
            for fill in fills:
                outside &= block != fill
        if (kept := block[inside]).size:
            low, high = min(low, float(kept.min())), max(high, float(kept.max()))
        outliers += int(np.count_nonzero(outside))
        in_patches += int(np.count_nonzero(outside[:-1, :-1] & outside[1:, :-1] & outside[:-1, 1:]))
    are_many = outliers > _FEW_SAMPLES * samples.values.shape[2]
    return _Inliers(low, high, outliers, are_many and 4 * in_patches >= outliers)


def _filled(samples: Samples, fills: list[float]) -> np.ndarray | None:
    filled = None
    for fill in fills:
        if _means_no_data(samples, fill):
            filled = either(filled, Samples(samples.values, (fill,) * samples.values.shape[2]).empty_pixels())
    return filled


def _warning(inliers: _Inliers, fills: list[float], whole: Range) -> str:
    left_out = [f"the fill value {fill:g}" for fill in fills]
    if inliers.outliers:
        left_out.append(f"{inliers.outliers:,} extreme sample{'s' * (inliers.outliers != 1)}")
    return (
        f"to keep the contrast, the stretch leaves out {' and '.join(left_out)}, and runs from "
        f"{inliers.low:g} to {inliers.high:g}; --stretch minmax (stretch='minmax') runs from {whole.low:g} "
        f"to {whole.high:g}"
    )
