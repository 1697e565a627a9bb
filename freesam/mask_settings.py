"""Checking the automatic mask generator's arguments."""

import importlib
import math
import numbers
from typing import Any

import numpy as np

from freesam.errors import FreesamError, first_line
from freesam.stock import SamAutomaticMaskGenerator, amg

_MODES = ("binary_mask", "uncompressed_rle", "coco_rle")
_REALS = (
    "pred_iou_thresh",
    "stability_score_thresh",
    "stability_score_offset",
    "box_nms_thresh",
    "crop_nms_thresh",
    "crop_overlap_ratio",
    "min_mask_region_area",
)


def _require_number(name: str, value: Any, least: int | None = None, *, whole: bool = False) -> None:
    fits = isinstance(value, numbers.Integral if whole else numbers.Real) and math.isfinite(value)
    if not fits or (least is not None and value < least):
        bound = "" if least is None else f" of at least {least}"
        raise FreesamError(f"{name} must be {'an integer' if whole else 'a number'}{bound}, not {value!r}")


def _require_library(module: str, feature: str, package: str) -> None:
    try:
        importlib.import_module(module)
    except ImportError as error:
        raise FreesamError(f"{feature} needs `pip install {package}` ({first_line(error)})") from error


def _require_grids(grids: Any, count: int) -> None:
    try:
        arrays = [np.asarray(grids[layer], np.float64) for layer in range(count)]
    except (TypeError, ValueError, LookupError) as error:
        raise FreesamError(
            f"point_grids must hold an array for each layer of crops: {count} in all"
        ) from error
    if not all(grid.ndim == 2 and grid.shape[1] == 2 and np.isfinite(grid).all() for grid in arrays):
        raise FreesamError("each of point_grids must be N x 2 finite numbers: X and Y from 0 to 1")


def grids_for(per_side: int | None, grids: Any, layers: int, factor: int) -> list[np.ndarray]:
    """The points for each layer of crops, from whichever of the first two arguments is given."""
    if (per_side is None) == (grids is None):
        raise FreesamError("give either points_per_side or point_grids, and None for the other")
    if per_side is None:
        return grids
    _require_number("points_per_side", per_side, 1)
    _require_number("crop_n_layers", layers, 0, whole=True)
    _require_number("crop_n_points_downscale_factor", factor)
    if layers and (factor <= 0 or factor**layers > per_side):
        raise FreesamError(f"crop_n_points_downscale_factor={factor} leaves a layer of crops without points")
    return amg.build_all_layer_point_grids(per_side, layers, factor)


def check_settings(settings: SamAutomaticMaskGenerator) -> None:
    _require_number("points_per_batch", settings.points_per_batch, 1, whole=True)
    _require_number("crop_n_layers", settings.crop_n_layers, 0, whole=True)
    for name in _REALS:
        _require_number(name, getattr(settings, name))
    if settings.crop_n_layers and settings.crop_overlap_ratio > 1:
        raise FreesamError(f"crop_overlap_ratio must be at most 1, not {settings.crop_overlap_ratio}")
    _require_grids(settings.point_grids, settings.crop_n_layers + 1)
    if settings.output_mode not in _MODES:
        raise FreesamError(f"output_mode must be one of {', '.join(_MODES)}, not {settings.output_mode!r}")
    if settings.output_mode == "coco_rle":
        _require_library("pycocotools.mask", "output_mode='coco_rle'", "pycocotools")
    if settings.min_mask_region_area > 0:
        _require_library("cv2", "min_mask_region_area", "opencv-python-headless")
