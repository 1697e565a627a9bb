"""The settings of automatic masks. Their names and defaults are those of segment-anything's generator."""

import math
import numbers
from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np

from freesam.errors import FreesamError

# Beyond these, the points or crops of a single image would fill the memory, or take hours on any device.
_MOST_PER_SIDE = 4096  # four for each pixel of the model's input
_MOST_LAYERS = 10  # layer n has 4^n crops
_MOST_POINTS = 100_000_000  # in all the crops of an image


@dataclass(frozen=True)
class AutomaticSettings:
    point_grids: list[np.ndarray]  # for each crop layer, N x 2 normalized coordinates (0 to 1)
    points_per_batch: int = 64
    pred_iou_thresh: float = 0.88
    stability_score_thresh: float = 0.95
    stability_score_offset: float = 1.0
    box_nms_thresh: float = 0.7
    crop_n_layers: int = 0
    crop_nms_thresh: float = 0.7
    crop_overlap_ratio: float = 512 / 1500
    min_mask_region_area: float = 0

    @classmethod
    def with_grid(
        cls, points_per_side: int = 32, crop_n_points_downscale_factor: int = 1, **rest: Any
    ) -> Self:
        layers, factor = rest.get("crop_n_layers", 0), crop_n_points_downscale_factor
        _require_number("points_per_side", points_per_side, 1, _MOST_PER_SIDE)
        _require_number("crop_n_layers", layers, 0, _MOST_LAYERS, whole=True)
        _require_number("crop_n_points_downscale_factor", factor)
        if layers and (not 0 < factor <= points_per_side or factor**layers > points_per_side):
            raise FreesamError(f"crop_n_points_downscale_factor={factor} leaves a crop layer without points")
        if points_per_side > _MOST_PER_SIDE * factor**layers:
            problem = f"gives a crop layer more than {_MOST_PER_SIDE} points per side"
            raise FreesamError(f"crop_n_points_downscale_factor={factor} {problem}")
        _require_few_points(int(points_per_side / factor**layer) ** 2 for layer in range(layers + 1))
        from segment_anything.utils import amg  # only now, as it imports torch

        return cls(amg.build_all_layer_point_grids(points_per_side, layers, factor), **rest)

    def __post_init__(self) -> None:
        _require_number("points_per_batch", self.points_per_batch, 1, whole=True)
        _require_number("crop_n_layers", self.crop_n_layers, 0, _MOST_LAYERS, whole=True)
        for name in (field.name for field in fields(self) if field.type is float):
            _require_number(name, getattr(self, name))
        if self.crop_n_layers and self.crop_overlap_ratio > 1:
            raise FreesamError(f"crop_overlap_ratio must be at most 1, not {self.crop_overlap_ratio}")
        count = self.crop_n_layers + 1
        try:
            grids = [np.asarray(self.point_grids[layer], np.float64) for layer in range(count)]
        except (TypeError, ValueError, LookupError) as error:
            problem = f"point_grids must hold an array for each crop layer: {count} in all"
            raise FreesamError(problem) from error
        if not all(grid.ndim == 2 and grid.shape[1] == 2 and np.isfinite(grid).all() for grid in grids):
            raise FreesamError("each of point_grids must be N x 2 finite numbers: X and Y from 0 to 1")
        _require_few_points(map(len, grids))


def _require_few_points(per_crop: Iterable[int]) -> None:
    """per_crop: the number of points on each layer."""
    if (total := sum(count * 4**layer for layer, count in enumerate(per_crop))) > _MOST_POINTS:
        problem = f"the crops of an image would have {total:,} points, and the limit is {_MOST_POINTS:,}"
        raise FreesamError(f"{problem}: lower points_per_side or crop_n_layers")


def _require_number(
    name: str, value: Any, least: int | None = None, most: int | None = None, *, whole: bool = False
) -> None:
    fits = isinstance(value, numbers.Integral) or (
        not whole and isinstance(value, numbers.Real) and math.isfinite(value)
    )
    if not fits or (least is not None and value < least):
        bound = "" if least is None else f" of at least {least}"
        raise FreesamError(f"{name} must be {'an integer' if whole else 'a number'}{bound}, not {value!r}")
    if most is not None and value > most:
        raise FreesamError(f"{name} must be at most {most}, not {value!r}")
