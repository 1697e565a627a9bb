"""The names of `sam2.automatic_mask_generator`."""

import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch

from freesam.errors import FreesamError
from freesam.io.images import ImageLike, as_array
from freesam.models.decoder.prompts import Prompts
from freesam.models.sam2.model import Sam2
from freesam.models.sam2.segmenter import Sam2Segmenter
from freesam.models.segmenter import Decoded, Embedding
from freesam.sam2.build_sam import build_sam2_hf
from freesam.sam2.sam2_image_predictor import LOGIT_LIMIT, SAM2ImagePredictor
from freesam.segmentation.automatic import find_masks
from freesam.segmentation.generators import checked_arguments, record_of, settings_of

__all__ = ["SAM2AutomaticMaskGenerator"]

_METAS_STEPS = ("_generate_masks", "_process_crop", "_process_batch", "refine_with_m2m")


class SAM2AutomaticMaskGenerator:
    """Finds every object in an image by prompting with a grid of points. The arguments are Meta's."""

    output_mode: str

    def __init__(
        self,
        model: Sam2,
        points_per_side: int | None = 32,
        points_per_batch: int = 64,
        pred_iou_thresh: float = 0.8,
        stability_score_thresh: float = 0.95,
        stability_score_offset: float = 1.0,
        mask_threshold: float = 0.0,
        box_nms_thresh: float = 0.7,
        crop_n_layers: int = 0,
        crop_nms_thresh: float = 0.7,
        crop_overlap_ratio: float = 512 / 1500,
        crop_n_points_downscale_factor: int = 1,
        point_grids: list[np.ndarray] | None = None,
        min_mask_region_area: int = 0,
        output_mode: str = "binary_mask",
        use_m2m: bool = False,
        multimask_output: bool = True,
        **kwargs: Any,
    ) -> None:
        # The predictor fills regions, in the logits. SAM 1's generator does so afterwards, in the masks.
        vars(self).update(checked_arguments(locals() | {"min_mask_region_area": 0}))
        self.predictor = SAM2ImagePredictor(model, 0.0, min_mask_region_area, min_mask_region_area)
        self.mask_threshold, self.min_mask_region_area = mask_threshold, min_mask_region_area
        self.use_m2m, self.multimask_output = use_m2m, multimask_output

    @classmethod
    def from_pretrained(cls, model_id: str, **kwargs: Any) -> Self:
        """The keywords go to both `build_sam2` and the constructor."""
        return cls(build_sam2_hf(model_id, **kwargs), **kwargs)

    def generate(self, image: ImageLike) -> list[dict[str, Any]]:
        """The records of `SamAutomaticMaskGenerator`, with floats in the boxes."""
        if step := next((name for name in _METAS_STEPS if hasattr(self, name)), None):
            raise FreesamError(f"{type(self).__name__}.{step} would be ignored: freesam has no such step")
        settings, pixels = settings_of(self, min_mask_region_area=0), as_array(image)
        masks = find_masks(_Candidates(self), pixels, settings)
        records = [record_of(mask, pixels.shape[:2], self.output_mode) for mask in masks]
        for record in records:
            record |= {key: np.float32(record[key]).tolist() for key in ("bbox", "point_coords", "crop_box")}
        return records


class _Candidates(Sam2Segmenter):
    """Gives each point's masks as the generator wants them before its filters."""

    def __init__(self, generator: SAM2AutomaticMaskGenerator) -> None:
        super().__init__(generator.predictor.model)
        self.generator = generator

    def decode(
        self,
        embeddings: Sequence[Embedding],
        prompts: Sequence[Prompts],
        multimask: bool,
        min_score: float = -math.inf,
    ) -> list[Decoded]:
        generator, transforms = self.generator, self.generator.predictor._transforms
        first_floor = -math.inf if generator.use_m2m else min_score
        ((logits, scores, _),) = super().decode(embeddings, prompts, generator.multimask_output, first_floor)
        if generator.use_m2m:  # each mask goes in again with its point
            points, labels = (
                x if x is None else x.repeat_interleave(scores.shape[1], 0) for x in prompts[0][:2]
            )
            masks = logits.clamp(-LOGIT_LIMIT, LOGIT_LIMIT).flatten(0, 1)[:, None]
            (refined,) = super().decode(embeddings, [Prompts(points, labels, None, masks)], False, min_score)
            logits, scores = refined.logits.view(logits.shape), refined.scores.view(scores.shape)
        if transforms.max_hole_area > 0 or transforms.max_sprinkle_area > 0:
            wanted = torch.nonzero(scores > min_score, as_tuple=True)
            logits[wanted] = transforms._filled(logits[wanted])
        return [Decoded(logits, scores, generator.mask_threshold)]
