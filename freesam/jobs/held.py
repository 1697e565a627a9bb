"""Masks that a program already holds, as a job's own masks."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from numbers import Integral
from typing import Any

import numpy as np

from freesam.errors import FreesamError, prefixed
from freesam.io.prompts.values import identifier, integer, number, text
from freesam.jobs.finishing import Segmented, segmented
from freesam.jobs.inputs.reading import Loaded
from freesam.jobs.work import Settings
from freesam.masks import rle, spans
from freesam.masks.records import Mask, Prompt

_FIELDS: dict[str, Any] = {"id": identifier, "category_id": integer, "category": text, "score": number}


class NoModel:
    """Takes the place of a `JobModel`, for items that have their masks."""

    batch_size = 1

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def start(self, batch: list[Loaded]) -> list[Any]:
        return [list(one.item.masks or ()) for one in batch]

    def finish(self, one: Loaded, masks: Any) -> Segmented:
        return segmented(one, masks, self._settings)


def masks_of(image: object, given: Any) -> tuple[Mask, ...]:
    if isinstance(given, Mapping | str) or not isinstance(given, Iterable) or getattr(given, "ndim", 3) == 2:
        raise FreesamError(f"{image}: give a list of masks, or an N x H x W array")
    masks = []
    for place, one in enumerate(given):
        with prefixed(f"{image}: mask {place}"):
            masks.append(_mask(one if isinstance(one, Mapping) else {"segmentation": one}, place))
    return tuple(masks)


def _mask(record: Mapping[str, Any], place: int) -> Mask:
    pixels = _pixels(record.get("segmentation"))
    height, width = pixels.shape
    stated: dict[str, Any] = {
        name: read(value.item() if hasattr(value, "item") else value, name)
        for name, read in (_FIELDS | dict.fromkeys(("predicted_iou", "stability_score"), number)).items()
        if (value := record.get(name)) is not None
    }
    runs = rle.from_mask(pixels)
    return Mask(
        runs,
        spans.bbox(spans.from_runs(runs, height)),
        stated.pop("predicted_iou", 1.0),
        stated.pop("stability_score", 1.0),
        np.asarray(record.get("point_coords", []), float).reshape(-1, 2).tolist(),
        np.asarray(record.get("crop_box", [0, 0, width, height]), int).tolist(),
        Prompt(**stated, origin=f"number {place} of those given", size=(height, width)),
    )


def _pixels(given: Any) -> np.ndarray:
    match given:
        case {"size": [Integral() as height, Integral() as width], "counts": counts}:
            return _decoded(counts, int(height), int(width))
    pixels = np.asarray(given.detach().cpu() if hasattr(given, "detach") else given)
    pixels = pixels[0] if pixels.ndim == 3 and len(pixels) == 1 else pixels  # as `predict_torch` gives them
    if pixels.ndim != 2 or not pixels.size or pixels.dtype.kind not in "biuf":
        raise FreesamError("it must be an H x W array or COCO's run lengths, or have one as `segmentation`")
    if pixels.dtype != bool and not (np.isin(pixels, (0, 1)).all() or np.isin(pixels, (0, 255)).all()):
        raise FreesamError("its values must be 0 and 1, or 0 and 255: threshold logits, and split labels")
    return pixels.astype(bool, copy=False)


def _decoded(counts: Any, height: int, width: int) -> np.ndarray:
    from pycocotools import mask as coco

    if isinstance(counts, str | bytes):
        with suppress(ValueError):
            pixels = coco.decode({"size": [height, width], "counts": counts})
            if coco.encode(pixels)["counts"] == os.fsencode(counts):  # it lets too few runs pass
                return pixels.astype(bool)
    elif (runs := np.asarray(counts)).dtype.kind in "iu" and runs.sum() == height * width and runs.min() >= 0:
        return rle.to_mask(runs, (height, width))
    raise FreesamError(f"its run lengths do not add up to {width} x {height} pixels")
