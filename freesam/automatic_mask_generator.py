"""`freesam.SamAutomaticMaskGenerator`: segment-anything's generator, without its full-size float masks."""

import copy
import importlib
import inspect
import threading
import warnings
from typing import Any

import numpy as np
import segment_anything
import torch

from freesam import memory
from freesam.errors import FallbackWarning, FreesamError, first_line
from freesam.io.images import ImageLike, as_array
from freesam.models.decoder.prompts import moved
from freesam.models.family import Model, segmenter_of
from freesam.models.replaced import replaced_method, replaced_resize
from freesam.models.sam import forks
from freesam.models.sam.segmenter import SamSegmenter
from freesam.predictor import SamPredictor
from freesam.segmentation.automatic import find_masks
from freesam.segmentation.generators import checked_arguments, record_of, settings_of

__all__ = ["SamAutomaticMaskGenerator"]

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
        given, is_sam = checked_arguments(locals()), isinstance(segmenter_of(model), SamSegmenter)
        if is_sam:
            if min_mask_region_area > 0:
                _require_opencv()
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
        settings, pixels, method = settings_of(self), as_array(image), self._replaced_method()
        if method or not multimask_output:
            cause = f"{method} is replaced" if method else "multimask_output is off"
            warnings.warn(f"{cause}, so segment-anything's slower mask generator runs", FallbackWarning, 2)
            with _STOCK_RUNS:
                return super().generate(pixels, *(() if multimask_output else (False,)))
        segmenter = segmenter_of(self.model if self.predictor is None else self.predictor.model)
        masks = find_masks(segmenter, pixels, settings)
        return [record_of(mask, pixels.shape[:2], self.output_mode) for mask in masks]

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


def _require_opencv() -> None:
    """Stock's constructor imports it."""
    try:
        importlib.import_module("cv2")
    except ImportError as error:
        advice = f"`pip install opencv-python-headless` ({first_line(error)})"
        raise FreesamError(f"min_mask_region_area needs {advice}") from error
