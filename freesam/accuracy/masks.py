"""Comparing two models' masks of the image that both have just embedded."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from freesam.accuracy.objects import clear_objects
from freesam.accuracy.probe import Probe
from freesam.io.coco import CocoImage, inner_points


class Match(NamedTuple):
    """One box through both models. The box and the masks are in the same pixels."""

    iou: float  # NaN if either model gave NaN
    box: list[float]  # XYXY
    reference: np.ndarray  # H x W bool
    model: np.ndarray
    # Against the annotated mask: the model's from the box and from the point, then the reference's.
    annotated_ious: tuple[float, ...] = ()


def match_clear_objects(ours: Probe, theirs: Probe) -> Iterator[Match]:
    """The objects that the reference is sure of, in the pixels of the embedded image."""
    boxes, wanted = clear_objects(theirs)
    if len(boxes):
        for box, reference, logits in zip(boxes, wanted.numpy(), ours.from_boxes(boxes), strict=True):
            yield Match(_iou(ours, logits, reference), box.tolist(), reference, _mask(ours, logits))
        return
    # With nothing to compare, a decoder that gives NaN must still fail.
    whole = [0.0, 0.0, *ours.size[::-1]]
    if not ours.from_boxes(torch.tensor([whole], dtype=torch.float32)).isfinite().all():
        nothing = np.zeros(ours.size, bool)
        yield Match(math.nan, whole, nothing, nothing)


def match_annotated_objects(ours: Probe, theirs: Probe, image: CocoImage) -> Iterator[Match]:
    """Every annotated object, in the file's pixels. One at a time: an image may hold hundreds."""
    scale = np.divide(ours.size, image.size)[::-1]
    for index, box in enumerate(image.boxes):
        truth = image.mask(index)
        boxes = torch.tensor(box * np.tile(scale, 2), dtype=torch.float32)[None]
        points = torch.tensor(inner_points(truth[None]) * scale, dtype=torch.float32)
        got, wanted = (probe.from_boxes(boxes, image.size)[0] for probe in (ours, theirs))
        annotated = tuple(
            _iou(probe, logits, truth)
            for probe, boxed in ((ours, got), (theirs, wanted))
            for logits in (boxed, probe.best_from_points(points, image.size)[0])
        )
        reference = _mask(theirs, wanted)
        iou = _iou(ours, got, reference) if wanted.isfinite().all() else math.nan
        yield Match(iou, box.tolist(), reference, _mask(ours, got), annotated)


def _mask(probe: Probe, logits: Tensor) -> np.ndarray:
    return logits.numpy() > probe.sam.mask_threshold


def _iou(probe: Probe, logits: Tensor, wanted: np.ndarray) -> float:
    if not logits.isfinite().all():
        return math.nan
    mask = _mask(probe, logits)
    union = np.count_nonzero(mask | wanted)
    return float(np.count_nonzero(mask & wanted) / union) if union else 1.0
