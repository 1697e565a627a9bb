"""`freesam.SamAutomaticMaskGenerator`: segment-anything's generator, without its full-size float masks."""

import copy
import inspect
import math
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from freesam import memory, stock
from freesam.errors import FallbackWarning, FreesamError
from freesam.io.images import ImageLike, as_array
from freesam.io.rle import to_mask
from freesam.kernels.mask_frame import Frame
from freesam.mask_search import Crop, search
from freesam.mask_sets import Found, suppress, without_small_regions
from freesam.mask_settings import check_settings, grids_for
from freesam.models import forks
from freesam.models.decoder.prompts import moved
from freesam.models.preprocess import prepare_image
from freesam.models.replaced import replaced_method, replaced_resize
from freesam.predictor import SamPredictor

_CROPS_AT_ONCE = 4
# Methods that stock's generator calls and ours does not: of the generator, its predictor and the model.
_BYPASSED = (
    ("_generate_masks", "_process_crop", "_process_batch", "postprocess_small_regions"),
    ("set_image", "set_torch_image", "predict_torch"),
    ("postprocess_masks",),
)
_STOCK_RUNS = threading.RLock()  # it keeps the image in its predictor, which threads cannot share


class SamAutomaticMaskGenerator(stock.SamAutomaticMaskGenerator):
    """Finds every object in an image by prompting with a grid of points. The arguments are stock's."""

    def __init__(
        self,
        model: stock.Sam,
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
        if not hasattr(model, "image_encoder"):
            raise FreesamError(f"model must be a Sam, as freesam.load gives, not {type(model).__name__}")
        grids = grids_for(points_per_side, point_grids, crop_n_layers, crop_n_points_downscale_factor)
        super().__init__(
            model,
            points_per_side=None,
            points_per_batch=points_per_batch,
            pred_iou_thresh=pred_iou_thresh,
            stability_score_thresh=stability_score_thresh,
            stability_score_offset=stability_score_offset,
            box_nms_thresh=box_nms_thresh,
            crop_n_layers=crop_n_layers,
            crop_nms_thresh=crop_nms_thresh,
            crop_overlap_ratio=crop_overlap_ratio,
            crop_n_points_downscale_factor=crop_n_points_downscale_factor,
            point_grids=grids,
        )
        # Set here, since stock would import their libraries with no word of what to install.
        self.min_mask_region_area, self.output_mode = min_mask_region_area, output_mode
        self.predictor = SamPredictor(model)
        check_settings(self)

    def generate(self, image: ImageLike, multimask_output: bool = True) -> list[dict[str, Any]]:
        """A record for each mask: segmentation, area, bbox, predicted_iou, point_coords, stability_score and
        crop_box.

        image: as for `SamPredictor.set_image`. An array's colours are in RGB order.
        multimask_output: as in SAM-HQ, which alone can turn it off.
        """
        if not multimask_output and "multimask_output" not in inspect.signature(super().generate).parameters:
            raise FreesamError("multimask_output=False needs SAM-HQ installed as segment_anything")
        method = self._replaced_method()
        if method or not multimask_output:
            cause = f"{method} is replaced" if method else "multimask_output is off"
            warnings.warn(f"{cause}, so segment-anything's slower mask generator runs", FallbackWarning, 2)
            check_settings(self)
            with _STOCK_RUNS:
                return super().generate(as_array(image), *(() if multimask_output else (False,)))
        records = self._records(image)
        for record in records:
            rle = record["segmentation"]
            if self.output_mode == "binary_mask":
                with memory.MASKS:
                    record["segmentation"] = to_mask(rle["counts"], rle["size"])
                continue
            rle["counts"] = rle["counts"].tolist()
            if self.output_mode == "coco_rle":
                record["segmentation"] = stock.amg.coco_encode_rle(rle)
        return records

    def _records(self, image: ImageLike) -> list[dict[str, Any]]:
        """The records of mode `uncompressed_rle`, with each `counts` an int64 array."""
        check_settings(self)  # the attributes are writable
        pixels = as_array(image)
        masks: list[Found] = []
        with torch.no_grad():
            for crop in self._crops(pixels):
                with memory.POINTS:
                    masks += search(self, crop)
        size = pixels.shape[0], pixels.shape[1]
        if self.crop_n_layers:  # masks from smaller crops win
            areas = np.array([math.prod(_xywh(found.crop)[2:]) for found in masks], np.float32)
            masks = [masks[i] for i in suppress([m.box for m in masks], 1 / areas, self.crop_nms_thresh)]
        if self.min_mask_region_area > 0:
            threshold = max(self.box_nms_thresh, self.crop_nms_thresh)
            masks = without_small_regions(masks, size, self.min_mask_region_area, threshold)
        return [_record(found, size) for found in masks]

    def _crops(self, pixels: np.ndarray) -> Iterator[Crop]:
        sam, size = self.predictor.model, (pixels.shape[0], pixels.shape[1])
        boxes, layers = stock.amg.generate_crop_boxes(size, self.crop_n_layers, self.crop_overlap_ratio)
        crops = [
            (box, layer, pixels[box[1] : box[3], box[0] : box[2]])
            for box, layer in zip(boxes, layers, strict=True)
            if box[0] < box[2] and box[1] < box[3]  # an image of a few pixels has empty crops
        ]
        for start in range(0, len(crops), _CROPS_AT_ONCE):
            some = crops[start : start + _CROPS_AT_ONCE]
            inputs = [prepare_image(sam, part, swap=sam.image_format != "RGB") for _, _, part in some]
            with memory.MODEL:
                embeddings = forks.embed(sam, torch.cat([x for x, _ in inputs]))[0].split(1)
            for (box, layer, part), (_, inner), features in zip(some, inputs, embeddings, strict=True):
                height, width = part.shape[:2]
                frame = Frame(sam.image_encoder.img_size, inner, (height, width))
                yield Crop(box, size, frame, features, self.point_grids[layer] * np.array([[width, height]]))

    def _replaced_method(self) -> str | None:
        if forks.is_hq(self.predictor.model):
            return "the mask decoder"
        owners = zip((self, self.predictor, self.predictor.model), _BYPASSED, strict=True)
        found = (replaced_method(owner, *names) for owner, names in owners)
        return next(filter(None, found), None) or replaced_resize(self.predictor)

    def _process_crop(self, *args: Any, **kwargs: Any) -> Any:
        data = super()._process_crop(*args, **kwargs)
        data["crop_boxes"] = data["crop_boxes"].reshape(-1, 4)  # stock fails if no crop has a mask
        return data

    def _process_batch(self, *args: Any, **kwargs: Any) -> Any:
        generator = copy.copy(self)
        generator.predictor = _HostPoints(self.predictor)  # type: ignore[assignment]
        with memory.POINTS:
            return super(SamAutomaticMaskGenerator, generator)._process_batch(*args, **kwargs)


class _HostPoints:
    """A predictor for stock's generator, which makes float64 points on its predictor's device. MPS has no
    float64, so this one names the CPU, and moves the points itself."""

    device = "cpu"

    def __init__(self, predictor: stock.SamPredictor) -> None:
        self._predictor = predictor

    def __getattr__(self, name: str) -> Any:
        return getattr(self._predictor, name)

    def predict_torch(self, points: torch.Tensor, labels: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        device = self._predictor.device
        return self._predictor.predict_torch(moved(points, device), moved(labels, device), *args, **kwargs)


def _xywh(box: list[int]) -> list[int]:
    return [box[0], box[1], box[2] - box[0], box[3] - box[1]]


def _record(found: Found, size: tuple[int, int]) -> dict[str, Any]:
    return {
        "segmentation": {"size": list(size), "counts": found.runs},
        "area": int(found.runs[1::2].sum()),
        "bbox": _xywh(found.box),
        "predicted_iou": found.score,
        "point_coords": [found.point],
        "stability_score": found.stability,
        "crop_box": _xywh(found.crop),
    }
