"""What the mask generators of both families share: their arguments, and their records."""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from types import SimpleNamespace
from typing import Any

from segment_anything.utils import amg

from freesam import memory
from freesam.errors import FreesamError
from freesam.masks.records import Mask
from freesam.masks.rle import to_mask
from freesam.segmentation.settings import AutomaticSettings

_SETTINGS = [field.name for field in fields(AutomaticSettings)]
_ATTRIBUTES = {*_SETTINGS, "crop_n_points_downscale_factor", "output_mode"}
_MODES = ("binary_mask", "uncompressed_rle", "coco_rle")


def checked_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a constructor's that become attributes, with `point_grids` in place of `points_per_side`."""
    given, side = {name: arguments[name] for name in _ATTRIBUTES}, arguments["points_per_side"]
    if (side is None) == (given["point_grids"] is None):
        raise FreesamError("give either points_per_side or point_grids, and None for the other")
    if side is not None:
        factor, layers = given["crop_n_points_downscale_factor"], given["crop_n_layers"]
        given["point_grids"] = AutomaticSettings.with_grid(side, factor, crop_n_layers=layers).point_grids
    settings_of(SimpleNamespace(**given))
    return given


def settings_of(generator: Any, **instead: Any) -> AutomaticSettings:
    """From its current attributes, which users may change."""
    if (mode := generator.output_mode) not in _MODES:
        raise FreesamError(f"output_mode must be one of {', '.join(_MODES)}, not {mode!r}")
    return AutomaticSettings(**{name: getattr(generator, name) for name in _SETTINGS} | instead)


def record_of(mask: Mask, size: Sequence[int], mode: str) -> dict[str, Any]:
    if mode == "binary_mask":
        with memory.MASKS:
            return mask.record(to_mask(mask.runs, (size[0], size[1])))
    rle = {"size": list(size), "counts": mask.runs.tolist()}
    return mask.record(amg.coco_encode_rle(rle) if mode == "coco_rle" else rle)
