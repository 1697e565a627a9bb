"""Comparing two models' masks for the image that both have just embedded."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from freesam.accuracy.annotations import AnnotatedImage, inner_point
from freesam.accuracy.probe import Probe
from freesam.masks.records import Box, Prompt
from freesam.segmentation.automatic import Crop, search
from freesam.segmentation.settings import AutomaticSettings

# An ambiguous prompt flips on any rounding, so it measures nothing. These settings find clear objects.
_CLEAR = AutomaticSettings.with_grid(6, points_per_batch=8, pred_iou_thresh=0.85, stability_score_thresh=0.9)
_MIN_AREA = 0.002  # of the image: in a smaller mask, a few edge pixels decide the IoU
_MOST_OBJECTS = 16


class Match(NamedTuple):
    """One box through both models. The box and the masks are in the same pixels."""

    iou: float  # NaN if either model gave NaN
    box: Box
    reference: np.ndarray  # H x W bool
    model: np.ndarray
    # Against the annotated mask: the model's from the box and from the point, then the reference's.
    annotated_ious: tuple[float, ...] = ()


def match_clear_objects(ours: Probe, theirs: Probe) -> Iterator[Match]:
    """Compare the objects that the reference segments confidently."""
    (height, width), least = theirs.size, _MIN_AREA * math.prod(theirs.size)
    whole, matched = Crop([0, 0, width, height], theirs.size, theirs.embedding, _CLEAR.point_grids[0]), False
    found = [mask.corners for mask in search(theirs.segmenter, whole, _CLEAR) if mask.area >= least]
    for box in ((x0, y0, x1 + 1, y1 + 1) for x0, y0, x1, y1 in found[:_MOST_OBJECTS]):
        (wanted,) = theirs.logits([Prompt(box)])
        is_stable = (wanted > 1).sum() >= _CLEAR.stability_score_thresh * (wanted > -1).sum()
        if is_stable and (wanted > 0).sum() >= least:
            (got,), matched = ours.logits([Prompt(box)]), True
            yield Match(_iou(got, wanted > 0), box, wanted > 0, got > 0)
    # Even with nothing to compare, a decoder that outputs NaN must fail.
    if not matched and np.isnan(ours.logits([Prompt((0, 0, width, height))])).any():
        nothing = np.zeros(ours.size, bool)
        yield Match(math.nan, (0, 0, width, height), nothing, nothing)


def match_annotated_objects(ours: Probe, theirs: Probe, image: AnnotatedImage) -> Iterator[Match]:
    """Every annotated object. One at a time: an image may hold hundreds."""
    for index, box in enumerate(map(tuple, image.boxes.tolist())):
        truth = image.mask(index)
        prompts = Prompt(box), Prompt(points=((*inner_point(truth), 1),))
        results = [probe.logits([prompt])[0] for probe in (ours, theirs) for prompt in prompts]
        got, wanted = results[::2]
        iou = _iou(got, wanted > 0) if not np.isnan(wanted).any() else math.nan
        yield Match(iou, box, wanted > 0, got > 0, tuple(_iou(logits, truth) for logits in results))


def _iou(logits: np.ndarray, wanted: np.ndarray) -> float:
    if np.isnan(logits).any():
        return math.nan
    union = np.count_nonzero((logits > 0) | wanted)
    return float(np.count_nonzero((logits > 0) & wanted) / union) if union else 1.0
