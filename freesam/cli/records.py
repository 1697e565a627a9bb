"""From the command line's prompts to mask records."""

from typing import cast

import numpy as np
import torch

from freesam.cli.prompts import Prompts
from freesam.errors import FreesamError
from freesam.io.masks import MaskRecord
from freesam.predictor import SamPredictor
from freesam.stock import amg


def predict_records(predictor: SamPredictor, prompts: Prompts) -> list[MaskRecord]:
    """One mask for each box, then one for the points together, in the image that is set."""
    records = []
    for box in prompts.boxes:
        logits, scores, _ = predictor.predict(box=box, multimask_output=False, return_logits=True)
        records.append(_best(logits, scores, predictor.model.mask_threshold, []))
    if prompts.points:
        points = np.array(prompts.points)
        # One point is ambiguous (a sleeve, a shirt, a person), so SAM offers three masks.
        logits, scores, _ = predictor.predict(
            points[:, :2], points[:, 2], multimask_output=len(points) == 1, return_logits=True
        )
        inside = [[x, y] for x, y, label in prompts.points if label]
        records.append(_best(logits, scores, predictor.model.mask_threshold, inside))
    return records


def automatic_records(predictor: SamPredictor, image: np.ndarray) -> list[MaskRecord]:
    """Every object in an H x W x 3 image, found with the generator's default settings."""
    from freesam.automatic import SamAutomaticMaskGenerator

    records = SamAutomaticMaskGenerator(predictor.model).generate(image)
    if not records:  # NaN scores pass no filter, and would look like an image with nothing in it
        predictor.set_image(image)
        predict_records(predictor, Prompts([(0, 0, 1)], []))
    return cast(list[MaskRecord], records)


def _best(logits: np.ndarray, scores: np.ndarray, threshold: float, points: list[list[float]]) -> MaskRecord:
    """The record of the highest-scoring of C x H x W logits."""
    if not np.isfinite(scores).all():
        raise FreesamError("the model's output is NaN: its weights may be damaged")
    best = torch.from_numpy(logits[scores.argmax()])
    mask = best > threshold
    return MaskRecord(
        segmentation=mask.numpy(),
        area=int(mask.sum()),
        bbox=amg.box_xyxy_to_xywh(amg.batched_mask_to_box(mask)).tolist(),
        point_coords=points,
        predicted_iou=float(scores.max()),
        stability_score=float(amg.calculate_stability_score(best, threshold, 1.0).nan_to_num()),
        crop_box=[0, 0, mask.shape[1], mask.shape[0]],
    )
