"""The masks of one crop: from its embedding and a grid of points to the runs of those that pass."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from freesam.io.rle import run_lengths
from freesam.kernels import dispatch
from freesam.kernels.mask_frame import Frame, Place
from freesam.kernels.transfer import to_device, to_numpy
from freesam.mask_sets import Found, suppress
from freesam.models.decoder import decode_points
from freesam.stock import SamAutomaticMaskGenerator, amg

# A point needs a quarter of the GPU memory that it does in stock, and the decoder is at its best with 256.
_GPU_BATCH_FACTOR = 4
_HELD_BYTES = 512 << 20  # of logits that wait for NMS; later ones wait as runs
_ENCODED_COLUMNS = 1 << 21  # at a time: the kernels count edges for each column of each mask


class Crop(NamedTuple):
    box: list[int]  # XYXY
    image_size: tuple[int, int]
    frame: Frame
    features: Tensor  # [1, C, h, w]
    points: np.ndarray  # [N, 2], in the crop's pixels


class _Batch(NamedTuple):
    """The masks of some points that passed every filter but NMS."""

    boxes: np.ndarray
    scores: np.ndarray
    stabilities: np.ndarray
    points: np.ndarray


def _candidates(settings: SamAutomaticMaskGenerator, crop: Crop) -> Iterator[tuple[Tensor, _Batch]]:
    sam, device = settings.predictor.model, crop.features.device
    measure = dispatch.part("masks", device).measure
    resized = settings.predictor.transform.apply_coords(crop.points, crop.frame.size)
    prompts = to_device(resized.astype(np.float32), device)
    step = int(settings.points_per_batch) * (_GPU_BATCH_FACTOR if device.type == "cuda" else 1)
    least = settings.pred_iou_thresh if settings.pred_iou_thresh > 0 else None
    whole = [0, 0, *crop.image_size[::-1]]
    for start in range(0, len(prompts), step):
        logits, scores, sources = decode_points(sam, crop.features, prompts[start : start + step], least)
        if not len(logits):  # several of MPS's operators refuse an empty tensor
            continue
        measures = measure(logits, crop.frame, sam.mask_threshold, settings.stability_score_offset)
        measured, scored, rows = to_numpy(measures, scores.float(), sources)
        boxes, areas = measured[:, 3:], measured[:, :3].astype(np.float32)
        with np.errstate(invalid="ignore", divide="ignore"):  # NaN for an empty mask, as in stock
            stabilities = areas[:, 0] / areas[:, 2]
        passed = np.ones(len(boxes), bool)
        if settings.stability_score_thresh > 0:
            passed = stabilities >= np.float32(settings.stability_score_thresh)
        if crop.box != whole:
            passed &= ~amg.is_box_near_crop_edge(torch.from_numpy(boxes), crop.box, whole).numpy()
        keep = np.flatnonzero(passed)
        if len(keep):
            columns = boxes, scored, stabilities, crop.points[start + rows]
            logits = logits[to_device(keep, device)]
            yield logits, _Batch(*(column[keep] for column in columns))
        del logits  # before the next batch is decoded


def _encode(logits: Tensor, crop: Crop, threshold: float) -> list[np.ndarray]:
    kernels = dispatch.part("masks", logits.device)
    (left, top, _, _), (height, width) = crop.box, crop.image_size
    runs = []
    for some in logits.split(max(1, _ENCODED_COLUMNS // width)):
        found, counts = to_numpy(*kernels.edges(some, crop.frame, threshold, Place(top, left, height)))
        each = np.split(found, counts.cumsum())[:-1]
        runs += [run_lengths(edges, height * width) for edges in each]
    return runs


def search(settings: SamAutomaticMaskGenerator, crop: Crop) -> list[Found]:
    """The crop's masks that pass the generator's filters and NMS, best first."""
    threshold = settings.predictor.model.mask_threshold
    batches, held = [], []
    runs: dict[int, np.ndarray] = {}
    count = size = 0
    for logits, batch in _candidates(settings, crop):
        batches.append(batch)
        size += logits.nbytes
        if size <= _HELD_BYTES:
            held.append((count, logits))
        else:
            runs.update(enumerate(_encode(logits, crop, threshold), count))
        count += len(logits)
    if not batches:
        return []
    boxes, scores, stabilities, points = map(np.concatenate, zip(*batches, strict=True))
    kept = suppress(boxes, scores, settings.box_nms_thresh)
    waiting = np.array(sorted(set(kept) - runs.keys()), np.int64)
    if len(waiting):
        parts = [
            (some, waiting[(waiting >= first) & (waiting < first + len(some))] - first)
            for first, some in held
        ]
        logits = torch.cat([some[to_device(rows, some.device)] for some, rows in parts if len(rows)])
        runs.update(zip(waiting.tolist(), _encode(logits, crop, threshold), strict=True))
    corner = crop.box[:2]
    columns = boxes + corner * 2, scores, points + corner, stabilities
    rows = zip(kept, *(column[kept].tolist() for column in columns), strict=True)
    return [
        Found(runs[i], box, score, point, stability, crop.box) for i, box, score, point, stability in rows
    ]
