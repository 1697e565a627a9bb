"""`freesam.SamAutomaticMaskGenerator`: segment-anything's generator, without its full-size float masks."""

import copy
import inspect
import threading
import warnings
from dataclasses import fields
from types import SimpleNamespace
from typing import Any

import numpy as np
import segment_anything
import torch
from segment_anything.utils import amg

from freesam import memory
from freesam.errors import FallbackWarning, FreesamError
from freesam.io.images import ImageLike, as_array
from freesam.masks.records import Mask
from freesam.masks.rle import to_mask
from freesam.models.decoder.prompts import moved
from freesam.models.family import Model, segmenter_of
from freesam.models.replaced import replaced_method, replaced_resize
from freesam.models.sam import forks
from freesam.models.sam.segmenter import SamSegmenter
from freesam.predictor import SamPredictor
from freesam.segmentation.automatic import find_masks
from freesam.segmentation.settings import AutomaticSettings

__all__ = ["SamAutomaticMaskGenerator"]

_SETTINGS = [field.name for field in fields(AutomaticSettings)]
_ARGUMENTS = {*_SETTINGS, "crop_n_points_downscale_factor", "output_mode"}
_MODES = ("binary_mask", "uncompressed_rle", "coco_rle")
# Methods that our fast path bypasses: the generator's, the predictor's, the transform's and the model's.
_BYPASSED = (
    ("_generate_masks", "_process_crop", "_process_batch", "postprocess_small_regions"),
    ("set_image", "set_torch_image", "predict_torch"),
    ("apply_coords",),
    ("postprocess_masks",),
)
_STOCK_RUNS = threading.RLock()  # stock's generator keeps the image in its predictor


class SamAutomaticMaskGenerator(segment_anything.SamAutomaticMaskGenerator):
    """Finds every object in an image by prompting with a grid of points. The arguments are stock's."""

    def __init__(
        self,
        model: Model,
        points_per_side: int | None = 32,
        points_per_batch: int = 64,
        pred_iou_thresh: float = 0.88,
        stability_score_thresh: float = 0.95,
        stability_score_offset: float = 1.0,
        box_nms_thresh: float = 0.7,
        crop_n_layers: int = 0,
        crop_nms_thresh: float = 0.7,
        crop_overlap_ratio: float = 512 / 1500,
        crop_n_points_downscale_factor: int = 1,
        point_grids: list[np.ndarray] | None = None,
        min_mask_region_area: int = 0,
        output_mode: str = "binary_mask",
    ) -> None:
        given = {name: value for name, value in locals().items() if name in _ARGUMENTS}
        is_sam = isinstance(segmenter_of(model), SamSegmenter)
        if (points_per_side is None) == (point_grids is None):
            raise FreesamError("give either points_per_side or point_grids, and None for the other")
        if points_per_side is not None:
            grid = points_per_side, crop_n_points_downscale_factor
            given["point_grids"] = AutomaticSettings.with_grid(*grid, crop_n_layers=crop_n_layers).point_grids
        _settings_of(SimpleNamespace(**given))  # first, since stock's errors do not say what to install
        if is_sam:
            super().__init__(model, points_per_side=None, **given)
            self.predictor: Any = SamPredictor(model)
        else:
            self.__dict__.update(given, predictor=None, model=model)

    def generate(self, image: ImageLike, multimask_output: bool = True) -> list[dict[str, Any]]:
        """A record for each mask: segmentation, area, bbox, predicted_iou, point_coords, stability_score and
        crop_box.

        image: as for `SamPredictor.set_image`. An array's colours are in RGB order.
        multimask_output: as in SAM-HQ. Only SAM-HQ can turn it off.
        """
        if not multimask_output and "multimask_output" not in inspect.signature(super().generate).parameters:
            raise FreesamError("multimask_output=False needs SAM-HQ installed as segment_anything")
        settings, pixels, method = _settings_of(self), as_array(image), self._replaced_method()
        if method or not multimask_output:
            cause = f"{method} is replaced" if method else "multimask_output is off"
            warnings.warn(f"{cause}, so segment-anything's slower mask generator runs", FallbackWarning, 2)
            with _STOCK_RUNS:
                return super().generate(pixels, *(() if multimask_output else (False,)))
        segmenter = segmenter_of(self.model if self.predictor is None else self.predictor.model)
        size = pixels.shape[0], pixels.shape[1]
        return [_record(mask, size, self.output_mode) for mask in find_masks(segmenter, pixels, settings)]

    def _replaced_method(self) -> str | None:
        if (predictor := self.predictor) is None:
            return None
        if forks.is_hq(predictor.model):
            return "the mask decoder"
        owners = zip((self, predictor, predictor.transform, predictor.model), _BYPASSED, strict=True)
        found = (replaced_method(owner, *names) for owner, names in owners)
        return next(filter(None, found), None) or replaced_resize(self.predictor)

    def _process_crop(self, *args: Any, **kwargs: Any) -> Any:
        data = super()._process_crop(*args, **kwargs)
        data["crop_boxes"] = data["crop_boxes"].reshape(-1, 4)  # stock fails if no crop has a mask
        return data

    def _process_batch(self, *args: Any, **kwargs: Any) -> Any:
        generator = copy.copy(self)
        generator.predictor = _HostPoints(self.predictor)
        with memory.POINTS:
            return super(SamAutomaticMaskGenerator, generator)._process_batch(*args, **kwargs)


def _settings_of(generator: Any) -> AutomaticSettings:
    """From its current attributes, which users may change."""
    if generator.output_mode not in _MODES:
        raise FreesamError(f"output_mode must be one of {', '.join(_MODES)}, not {generator.output_mode!r}")
    return AutomaticSettings(*(getattr(generator, name) for name in _SETTINGS))


def _record(mask: Mask, size: tuple[int, int], mode: str) -> dict[str, Any]:
    if mode == "binary_mask":
        with memory.MASKS:
            return mask.record(to_mask(mask.runs, size))
    rle = {"size": list(size), "counts": mask.runs.tolist()}
    return mask.record(amg.coco_encode_rle(rle) if mode == "coco_rle" else rle)


class _HostPoints:
    """Wraps a predictor for stock's generator, which creates float64 points on the predictor's device. MPS
    has no float64, so this reports the CPU as its device, and moves the points itself."""

    device = "cpu"

    def __init__(self, predictor: SamPredictor) -> None:
        self._predictor = predictor

    def __getattr__(self, name: str) -> Any:
        return getattr(self._predictor, name)

    def predict_torch(self, points: torch.Tensor, labels: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        device = self._predictor.device
        return self._predictor.predict_torch(moved(points, device), moved(labels, device), *args, **kwargs)
