"""`freesam.check`: the same images and prompts through a model and through its float original."""

import math
import os
from collections.abc import Iterable
from statistics import fmean

import numpy as np
import torch
from segment_anything.modeling import Sam
from segment_anything.utils.transforms import ResizeLongestSide

from freesam.accuracy.objects import clear_objects
from freesam.accuracy.probe import Probe
from freesam.accuracy.report import CheckReport
from freesam.checkpoints.sources import Source
from freesam.data import SAMPLE_IMAGE
from freesam.errors import FreesamError
from freesam.io.files import find_images
from freesam.io.images import ImageLike, as_array
from freesam.loader import checkpoint_of, load
from freesam.predictor import require_resizable

# Sound int8 gives about 0.01 on photographs, and int8 that ignores outlier channels 0.038.
_PHOTOGRAPH_ERROR = 0.025
# A flat image is quantization's hardest input: sound int8 gives up to 0.06.
_FLAT_IMAGE_ERROR = 0.08
_FLAT_DEVIATION = 4.0  # in grey levels


def check(
    sam: Sam,
    images: ImageLike | Iterable[ImageLike] | None = None,
    *,
    reference: Sam | Source | None = None,
    max_embedding_error: float | None = None,
    min_mean_iou: float = 0.98,
    min_worst_iou: float = 0.7,
) -> CheckReport:
    """Measure how closely `sam` follows its float original, and what each costs.

    images: one or several arrays, PIL images, files or folders; by default the built-in photograph.
    reference: a Sam, used as it is, or a source to load in fp16 (fp32 on a CPU). By default the checkpoint
        that `freesam.load` read `sam` from.
    max_embedding_error: by default 0.025, with 0.08 allowed for each flat image.
    """
    inputs = _list_images(images)
    original = _reference_for(sam, reference)
    size = sam.image_encoder.img_size
    ours, theirs = Probe(sam), Probe(original)
    errors, allowances, ious = [], [], []
    for item in inputs:
        image = as_array(item)
        require_resizable(image, size)
        image = ResizeLongestSide(size).apply_image(image)
        error, image_ious = _compare(ours, theirs, image)
        errors.append(error)
        ious += image_ious
        flat = image.std(axis=(0, 1)).max() < _FLAT_DEVIATION
        allowances.append(_FLAT_IMAGE_ERROR if flat else _PHOTOGRAPH_ERROR)
    return CheckReport(
        device=str(sam.device),
        images=len(inputs),
        masks=len(ious),
        embedding_error=fmean(errors),
        mean_iou=fmean(ious) if ious else None,
        worst_iou=float(np.min(ious)) if ious else None,  # unlike min, this keeps a NaN
        max_embedding_error=fmean(allowances) if max_embedding_error is None else max_embedding_error,
        min_mean_iou=min_mean_iou,
        min_worst_iou=min_worst_iou,
        model=ours.cost(),
        reference=theirs.cost(),
    )


@torch.no_grad()
def _compare(ours: Probe, theirs: Probe, image: np.ndarray) -> tuple[float, list[float]]:
    """One image's embedding error, and the IoU of each of its clear objects."""
    wanted, got = theirs.embed(image).cpu().double(), ours.embed(image).cpu().double()
    if got.shape != wanted.shape:
        raise FreesamError(
            f"the reference's embedding is {list(wanted.shape)}, the model's {list(got.shape)}"
        )
    error = float((got - wanted).norm() / wanted.norm())

    boxes, wanted_masks = clear_objects(theirs)
    if not len(boxes):
        # With nothing to compare, a decoder that gives NaN must still fail.
        whole = torch.tensor([[0.0, 0.0, image.shape[1], image.shape[0]]])
        return error, [] if ours.from_boxes(whole).isfinite().all() else [math.nan]
    logits = ours.from_boxes(boxes)
    masks = logits > ours.sam.mask_threshold
    ious = (masks & wanted_masks).sum((1, 2)) / (masks | wanted_masks).sum((1, 2))
    return error, ious.where(logits.isfinite().flatten(1).all(1), math.nan).tolist()


def _list_images(images: ImageLike | Iterable[ImageLike] | None) -> list[ImageLike]:
    if images is None:
        return [SAMPLE_IMAGE]
    inputs: list[ImageLike] = []
    for item in (
        [images] if isinstance(images, np.ndarray | str) or not isinstance(images, Iterable) else images
    ):
        inputs += find_images([item]) if isinstance(item, str | os.PathLike) else [item]
    if not inputs:
        raise FreesamError("images is empty: pass None to use the built-in sample")
    return inputs


def _reference_for(sam: Sam, reference: Sam | Source | None) -> Sam:
    original: Sam = checkpoint_of(sam) if reference is None else reference
    if original is None:
        raise FreesamError("this model is not from freesam.load: pass its float original as reference=")
    if not isinstance(original, torch.nn.Module):
        original = load(original, device=sam.device, precision="fp32" if sam.device.type == "cpu" else "fp16")
    theirs, ours = original.image_encoder.img_size, sam.image_encoder.img_size
    if theirs != ours:
        raise FreesamError(f"the reference takes images of {theirs} pixels, the model of {ours}")
    return original
