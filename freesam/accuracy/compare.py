"""`freesam.check`: the same images and prompts through a model and through its float original."""

import math
import os
from bisect import bisect
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from PIL import Image

from freesam.accuracy.annotations import AnnotatedImage, read_annotations
from freesam.accuracy.backbones import check_backbones
from freesam.accuracy.layer_errors import layer_errors
from freesam.accuracy.masks import Match, match_annotated_objects, match_clear_objects
from freesam.accuracy.picture import CloseUp, close_up
from freesam.accuracy.probe import Probe
from freesam.accuracy.report import AnnotatedIoU, CheckReport, ImageScore
from freesam.checkpoints.sources import Source
from freesam.data import SAMPLE_IMAGE
from freesam.errors import FreesamError
from freesam.io.files import find_images
from freesam.io.images import ImageLike, as_array
from freesam.loader import checkpoint_of, load_as
from freesam.models.family import Model, families, family_of
from freesam.models.segmenter import Embedding
from freesam.torch_state import torch_defaults

# Correct int8 gives about 0.01 on photographs; int8 that ignores outlier channels gives 0.038.
_PHOTOGRAPH_ERROR = 0.025
# A flat image is quantization's hardest input: correct int8 gives up to 0.06.
_FLAT_IMAGE_ERROR = 0.08
_FLAT_DEVIATION = 4.0  # in grey levels
_LISTED = 5  # images, and layers
_DRAWN = 4  # masks
_IMAGES_FOR_LAYERS = 2  # each costs another pass through the reference


@torch_defaults()
def check(
    sam: Model,
    images: ImageLike | Iterable[ImageLike] | None = None,
    *,
    reference: Model | Source | None = None,
    annotations: str | os.PathLike[str] | None = None,
    max_embedding_error: float | None = None,
    min_mean_iou: float = 0.98,
    min_worst_iou: float = 0.7,
) -> CheckReport:
    """Compare `sam` with its float original: accuracy, time and memory.

    images: one or several arrays, PIL images, files or folders; by default the built-in photograph.
    reference: a model, used as it is, or a source to load in fp16 (fp32 on a CPU). By default the checkpoint
        that `freesam.load` read `sam` from.
    annotations: a COCO instances file, whose boxes become the prompts. `images` is then its images' folder.
    max_embedding_error: by default 0.025, with 0.08 allowed for each flat image.

    Any other model from `optimize` needs its original as `reference`. Their vision transformers' outputs are
    compared, and `max_embedding_error` is 0.1 by default.
    """
    inputs = _inputs(SAMPLE_IMAGE if images is None else images, annotations)
    is_sam = any(family.owns(sam) for family in families())
    if hasattr(sam, "freesam_report") and not is_sam:
        if annotations is not None:
            raise FreesamError(f"annotations need a SAM from freesam.load, not a {type(sam).__name__}")
        named = ((_name(item, index), _read(item)) for index, item in enumerate(inputs))
        return check_backbones(sam, reference, named, max_embedding_error)
    if hasattr(reference, "freesam_report") and not is_sam:
        raise FreesamError("the optimized model comes first, and its original is the reference")
    ours, tally = Probe(sam), _Tally()
    device = ours.segmenter.device
    theirs = Probe(_reference_for(sam, reference, device))
    for index, item in enumerate(inputs):
        _compare(ours, theirs, item, _name(item, index), tally)

    worst = sorted(range(len(inputs)), key=lambda i: _largest_first(tally.images[i].embedding_error))
    layers = layer_errors(ours, theirs, (_read(inputs[i]) for i in worst[:_IMAGES_FOR_LAYERS]))
    return CheckReport(
        device=str(device),
        images=len(inputs),
        masks=len(tally.ious),
        embedding_error=fmean(score.embedding_error for score in tally.images),
        mean_iou=fmean(tally.ious) if tally.ious else None,
        worst_iou=_lowest(tally.ious),
        max_embedding_error=fmean(tally.allowances) if max_embedding_error is None else max_embedding_error,
        min_mean_iou=min_mean_iou,
        min_worst_iou=min_worst_iou,
        model=ours.meter.cost(),
        reference=theirs.meter.cost(),
        annotated_iou=None if annotations is None else _annotated_iou(tally.annotated_ious),
        worst_images=tuple(tally.images[i] for i in worst[:_LISTED]),
        worst_layers=tuple(sorted(layers, key=lambda layer: _largest_first(layer.error))[:_LISTED]),
        _close_ups=tuple(tally.close_ups),
    )


@dataclass
class _Tally:
    """The running results. Only the worst few masks are kept."""

    images: list[ImageScore] = field(default_factory=list)
    allowances: list[float] = field(default_factory=list)
    ious: list[float] = field(default_factory=list)
    annotated_ious: list[tuple[float, ...]] = field(default_factory=list)
    close_ups: list[CloseUp] = field(default_factory=list)

    def add(self, name: str, image: np.ndarray, match: Match) -> None:
        self.ious.append(match.iou)
        self.annotated_ious.append(match.annotated_ious)
        place = bisect(self.close_ups, _lowest_first(match.iou), key=lambda kept: _lowest_first(kept.iou))
        if place < _DRAWN:
            self.close_ups.insert(
                place, close_up(name, match.iou, image, match.reference, match.model, match.box)
            )
            del self.close_ups[_DRAWN:]


def _compare(ours: Probe, theirs: Probe, item: ImageLike | AnnotatedImage, name: str, tally: _Tally) -> None:
    image, is_annotated = _read(item), isinstance(item, AnnotatedImage)
    for probe in (theirs, ours):
        probe.embed(image, own_size=is_annotated)
    error = _embedding_error(ours.embedding, theirs.embedding)
    if not is_annotated:
        image = np.asarray(Image.fromarray(image).resize(ours.size[::-1], Image.Resampling.BILINEAR))
    flat = image.std(axis=(0, 1)).max() < _FLAT_DEVIATION
    tally.allowances.append(_FLAT_IMAGE_ERROR if flat else _PHOTOGRAPH_ERROR)

    earlier = len(tally.ious)
    annotated = match_annotated_objects(ours, theirs, item) if isinstance(item, AnnotatedImage) else None
    for match in annotated or match_clear_objects(ours, theirs):
        tally.add(name, image, match)
    tally.images.append(ImageScore(name=name, embedding_error=error, worst_iou=_lowest(tally.ious[earlier:])))


def _embedding_error(ours: Embedding, theirs: Embedding) -> float:
    """The relative error of the worst feature level."""
    if (side := ours.frame.side) != theirs.frame.side:
        raise FreesamError(f"the reference takes images of {theirs.frame.side} pixels, the model of {side}")
    errors = []
    for got, wanted in zip(ours.levels, theirs.levels, strict=False):
        if (shape := list(got.shape)) != list(wanted.shape):
            raise FreesamError(f"the reference's embedding is {list(wanted.shape)}, the model's {shape}")
        got, wanted = got.cpu().double(), wanted.cpu().double()
        errors.append(float((got - wanted).norm() / wanted.norm()))
    return min(errors, key=_largest_first)


def _annotated_iou(ious: list[tuple[float, ...]]) -> AnnotatedIoU:
    means = np.mean(ious, axis=0).tolist()
    return AnnotatedIoU(
        model_boxes=means[0], model_points=means[1], reference_boxes=means[2], reference_points=means[3]
    )


def _lowest(ious: list[float]) -> float | None:
    return min(ious, key=_lowest_first, default=None)


def _lowest_first(value: float) -> float:
    """A sort key that ranks NaN as the worst."""
    return -math.inf if math.isnan(value) else value


def _largest_first(value: float) -> float:
    return _lowest_first(-value)


def _name(item: ImageLike | AnnotatedImage, index: int) -> str:
    path = item.path if isinstance(item, AnnotatedImage) else item
    return str(path) if isinstance(path, Path) else f"image {index}"


def _read(item: ImageLike | AnnotatedImage) -> np.ndarray:
    return item.read() if isinstance(item, AnnotatedImage) else as_array(item)


def _inputs(images: Any, annotations: str | os.PathLike[str] | None) -> Sequence[ImageLike | AnnotatedImage]:
    is_one = isinstance(images, np.ndarray | str) or not isinstance(images, Iterable)
    given = [images] if is_one else list(images)
    if annotations is not None:
        if len(given) != 1 or not isinstance(given[0], str | os.PathLike) or not os.path.isdir(given[0]):
            raise FreesamError("with annotations, images must be the one folder that holds them")
        return read_annotations(Path(annotations), Path(given[0]))
    if not given:
        raise FreesamError("images is empty: pass None to use the built-in sample")
    return [one for x in given for one in (find_images([x]) if isinstance(x, str | os.PathLike) else [x])]


def _reference_for(sam: Model, reference: Model | Source | None, device: torch.device) -> Model:
    original: Model = checkpoint_of(sam) if reference is None else reference
    if original is None:
        raise FreesamError(
            "this model has no float checkpoint to compare with: pass its float original as reference=,"
            " or as --reference SOURCE on the command line"
        )
    if isinstance(original, torch.nn.Module):
        return original
    precision = "fp32" if device.type == "cpu" else "fp16"
    original = load_as(original, family_of(sam).stated(sam), device=device, precision=precision)
    if hasattr(sam, "image_format"):  # which the user sets, and no checkpoint records
        original.image_format = sam.image_format
    return original
