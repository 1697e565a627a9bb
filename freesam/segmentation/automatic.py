"""Every object in an image, from a grid of points. No full-size float mask is ever made."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from segment_anything.utils import amg
from torch import Tensor

from freesam import memory
from freesam.kernels import dispatch
from freesam.kernels.mask_frame import Place
from freesam.kernels.transfer import Download, to_device, to_numpy
from freesam.layers.watch import checking_once
from freesam.masks.cleaning import without_small_regions
from freesam.masks.edges import Edges
from freesam.masks.records import Mask
from freesam.masks.rle import run_lengths
from freesam.models.decoder.prompts import Prompts
from freesam.models.segmenter import Embedding, Segmenter
from freesam.segmentation.cleaning import suppress, without_duplicates
from freesam.segmentation.prompted import require_finite
from freesam.segmentation.settings import AutomaticSettings

_CROPS_AT_ONCE = 4
_GPU_BATCH_FACTOR = 2  # a point needs far less memory than in stock, and the decoder takes 128 at a time
_HELD_BYTES = 512 << 20  # of logits held for NMS; later masks are held as run lengths
_ENCODED_COLUMNS = 1 << 21  # at a time, which bounds the memory for their edges

Check = Callable[[], None]


class Crop(NamedTuple):
    box: list[int]  # XYXY
    image_size: tuple[int, int]
    embedding: Embedding
    grid: np.ndarray  # [N, 2] normalized coordinates


class _Batch(NamedTuple):
    """The candidates of some points, one after another."""

    logits: Tensor
    threshold: float
    points: np.ndarray
    download: Download  # of their measures and scores


class _Candidates(NamedTuple):
    """Masks that passed every filter but NMS."""

    boxes: np.ndarray
    scores: np.ndarray
    stabilities: np.ndarray
    points: np.ndarray


@torch.no_grad()
@checking_once()
def find_masks(
    segmenter: Segmenter, pixels: np.ndarray, settings: AutomaticSettings, check: Check = lambda: None
) -> list[Mask]:
    """pixels: H x W x 3 uint8 RGB. check: called for each batch of points, and may raise to stop."""
    masks: list[Mask] = []
    for crop in _crops(segmenter, pixels, settings):
        with memory.POINTS:
            masks += search(segmenter, crop, settings, check)
    if settings.crop_n_layers:  # masks from smaller crops win
        areas = np.array([math.prod(mask.crop_box[2:]) for mask in masks], np.float32)
        masks = without_duplicates(masks, 1 / areas, settings.crop_nms_thresh)
    if (least := settings.min_mask_region_area) > 0:  # masks that needed no cleaning win
        cleaned = [without_small_regions(mask, (pixels.shape[0], pixels.shape[1]), least) for mask in masks]
        untouched = [new is old for new, old in zip(cleaned, masks, strict=True)]
        masks = without_duplicates(cleaned, untouched, max(settings.box_nms_thresh, settings.crop_nms_thresh))
    return masks


def _crops(segmenter: Segmenter, pixels: np.ndarray, settings: AutomaticSettings) -> Iterator[Crop]:
    size = pixels.shape[0], pixels.shape[1]
    layered = zip(
        *amg.generate_crop_boxes(size, settings.crop_n_layers, settings.crop_overlap_ratio), strict=True
    )
    # An image of a few pixels has empty crops.
    crops = [(box, layer) for box, layer in layered if box[0] < box[2] and box[1] < box[3]]
    for start in range(0, len(crops), _CROPS_AT_ONCE):
        some = crops[start : start + _CROPS_AT_ONCE]
        embeddings = segmenter.embed([pixels[y0:y1, x0:x1] for (x0, y0, x1, y1), _ in some])
        for (box, layer), embedding in zip(some, embeddings, strict=True):
            yield Crop(box, size, embedding, settings.point_grids[layer])


def search(
    segmenter: Segmenter, crop: Crop, settings: AutomaticSettings, check: Check = lambda: None
) -> list[Mask]:
    """The crop's masks that pass the filters and NMS, best first."""
    batches, held = [], []
    runs: dict[int, np.ndarray] = {}
    count = size = 0
    for logits, threshold, batch in _candidates(segmenter, crop, settings, check):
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
    corner, crop_box = crop.box[:2], [*crop.box[:2], *crop.embedding.frame.size[::-1]]
    bboxes = np.hstack([boxes[:, :2] + corner, boxes[:, 2:] - boxes[:, :2]])
    columns = (column[kept].tolist() for column in (bboxes, scores, stabilities, (points + corner)[:, None]))
    return [
        Mask(runs[index], bbox, score, stability, point, list(crop_box))
        for index, bbox, score, stability, point in zip(kept, *columns, strict=True)
    ]


def _measured(
    segmenter: Segmenter, embedding: Embedding, points: np.ndarray, settings: AutomaticSettings, least: float
) -> Iterator[_Batch]:
    """The batches of points. A GPU is already at work on the next while the host filters one."""
    frame, device = embedding.frame, segmenter.device
    clicks, kernels = torch.from_numpy(frame.to_input(points))[:, None], dispatch.backend(device)
    ahead, factor = (1, _GPU_BATCH_FACTOR) if device.type == "cuda" else (0, 1)
    step = int(settings.points_per_batch) * factor

    def start(part: slice) -> _Batch:
        prompts = Prompts(clicks[part], torch.ones_like(clicks[part, :, 0]))
        ((logits, scores, threshold),) = segmenter.decode([embedding], [prompts], True, least)
        origins, logits = points[part].repeat(scores.shape[1], 0), logits.flatten(0, 1)
        scores, offset = scores.flatten().float(), settings.stability_score_offset
        measures = kernels.measure(logits, frame, threshold, offset, ~(scores <= least))
        return _Batch(logits, threshold, origins, Download(measures, scores, sleeps=False))

    queued: deque[_Batch] = deque()
    for first in range(0, len(points), step):
        queued.append(start(slice(first, first + step)))
        if len(queued) > ahead:
            yield queued.popleft()
    yield from queued


def _candidates(
    segmenter: Segmenter, crop: Crop, settings: AutomaticSettings, check: Check
) -> Iterator[tuple[Tensor, float, _Candidates]]:
    """For each batch of points, the logits of the masks that pass, their threshold, and their measures."""
    grid, whole = crop.grid * np.array([crop.embedding.frame.size[::-1]]), [0, 0, *crop.image_size[::-1]]
    least = settings.pred_iou_thresh if settings.pred_iou_thresh > 0 else -math.inf
    for logits, threshold, points, download in _measured(segmenter, crop.embedding, grid, settings, least):
        check()
        measures, scores = download.wait()
        if np.isnan(scores).all():
            require_finite(scores)
        boxes, areas = measures[:, 3:], measures[:, :3].astype(np.float32)
        with np.errstate(invalid="ignore", divide="ignore"):  # NaN for an empty mask, as in stock
            stabilities = areas[:, 0] / areas[:, 2]
        passed = (scores > np.float32(least)) | (least == -math.inf)
        if settings.stability_score_thresh > 0:
            passed &= stabilities >= np.float32(settings.stability_score_thresh)
        if crop.box != whole:
            passed &= ~amg.is_box_near_crop_edge(torch.from_numpy(boxes), crop.box, whole).numpy()
        keep = np.flatnonzero(passed)
        if len(keep):
            logits, columns = logits[to_device(keep, logits.device)], (boxes, scores, stabilities, points)
            yield logits, threshold, _Candidates(*(column[keep] for column in columns))
        del logits  # before the next batch is decoded


def _encode(logits: Tensor, crop: Crop, threshold: float) -> list[np.ndarray]:
    kernels, frame = dispatch.backend(logits.device), crop.embedding.frame
    (left, top, _, _), (height, width) = crop.box, crop.image_size
    runs = []
    for some in logits.split(max(1, _ENCODED_COLUMNS // width)):
        (numbers,) = to_numpy(kernels.edges(some, frame, threshold, 0.0, Place(top, left, height)))
        runs += [run_lengths(edges, height * width) for edges in Edges.of(numbers, len(some)).by_mask()]
    return runs
