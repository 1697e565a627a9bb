"""`--tile`: the masks of an image that is too large for one look, from overlapping crops of it."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import torch

from freesam import memory
from freesam.io.records import Box, Mask, Prompt
from freesam.jobs import seams, spans
from freesam.jobs.prompted import start_masks
from freesam.jobs.spans import Rect
from freesam.models import forks
from freesam.models.full_size import frame_of
from freesam.models.preprocess import prepare_image
from freesam.stock import Sam

if TYPE_CHECKING:
    from freesam.jobs.segmenter import Segmenter

_CONTEXT = 1.5  # a crop of a prompt's own is at least this many times as long as the prompt
_LONGEST_CROP = 4096  # a longer one is thinned out. SAM's masks have 256 logits a side in any case.


@torch.no_grad()
def segment(segmenter: "Segmenter", pixels: np.ndarray, prompts: Sequence[Prompt] | None) -> list[Mask]:
    """One mask a prompt, or with None every object, in the whole image's pixels."""
    tile, overlap = segmenter.settings.tile, segmenter.settings.tile_overlap
    assert tile is not None
    grid = _Grid((pixels.shape[0], pixels.shape[1]), tile, tile // 4 if overlap is None else overlap)
    if prompts is not None:
        return _prompted(segmenter.sam, pixels, prompts, grid)
    found = {
        rect: list(seams.pieces_of(segmenter.find_all(_cut_out(pixels, rect)), rect, grid.size))
        for rect in grid.tiles()
    }
    return seams.merge(found, grid.size)


class _Grid:
    """The fewest tiles of one size that cover an image with at least the overlap, evenly spaced."""

    def __init__(self, size: tuple[int, int], tile: int, overlap: int) -> None:
        self.size, self.tile = size, tile
        self.rows, self.columns = (_stretches(length, tile, overlap) for length in size)

    def tiles(self) -> list[Rect]:
        return [(left, top, right, bottom) for top, bottom in self.rows for left, right in self.columns]

    def crop_for(self, box: Box) -> Rect:
        """The tile that holds a box with the most margin, or else a crop around the box."""
        left, right = _roomiest(self.columns, box[0], box[2])
        top, bottom = _roomiest(self.rows, box[1], box[3])
        tile = left, top, right, bottom
        return self.around(box, self.tile) if seams.is_cut(box, tile, self.size) else tile

    def around(self, box: Box, side: int) -> Rect:
        """A crop of at least this side. Sides and places come in steps, so that neighbours share a crop."""
        while side < _CONTEXT * max(box[2] - box[0], box[3] - box[1]):
            side = math.ceil(side * _CONTEXT)

        def stretch(low: float, high: float, length: int) -> tuple[int, int]:
            step = max(side // 8, 1)
            start = max(min(round((low + high - side) / 2 / step) * step, length - side), 0)
            return start, min(start + side, length)

        left, right = stretch(box[0], box[2], self.size[1])
        top, bottom = stretch(box[1], box[3], self.size[0])
        return left, top, right, bottom


def _stretches(length: int, tile: int, overlap: int) -> list[tuple[int, int]]:
    if length <= tile:
        return [(0, length)]
    steps = math.ceil((length - tile) / (tile - overlap))
    return [(start, start + tile) for start in (i * (length - tile) // steps for i in range(steps + 1))]


def _roomiest(stretches: list[tuple[int, int]], low: float, high: float) -> tuple[int, int]:
    def margin(stretch: tuple[int, int]) -> float:  # the image's own sides cut nothing off
        start, end = stretch
        return min(low - start if start else math.inf, end - high if end < stretches[-1][1] else math.inf)

    return max(stretches, key=margin)


def _cut_out(pixels: np.ndarray, crop: Rect, step: int = 1) -> np.ndarray:
    return np.ascontiguousarray(pixels[crop[1] : crop[3] : step, crop[0] : crop[2] : step])


def _side(crop: Rect) -> int:
    return max(crop[2] - crop[0], crop[3] - crop[1])


def _extent(prompt: Prompt, size: tuple[int, int]) -> Box:
    """Of the box and all the points, inside the image."""
    corners = [point[:2] for point in prompt.points]
    if prompt.box is not None:
        corners += [prompt.box[:2], prompt.box[2:]]
    inside = np.clip(corners, 0, size[::-1])
    (x0, y0), (x1, y1) = inside.min(0).tolist(), inside.max(0).tolist()
    return x0, y0, x1, y1


def _prompted(sam: Sam, pixels: np.ndarray, prompts: Sequence[Prompt], grid: _Grid) -> list[Mask]:
    waiting: dict[Rect, list[int]] = defaultdict(list)
    for index, prompt in enumerate(prompts):
        waiting[grid.crop_for(_extent(prompt, grid.size))].append(index)
    masks: dict[int, Mask] = {}
    longest = min(grid.size) * sam.image_encoder.img_size  # of a strip, before it is resized to nothing
    while waiting:
        # A mask is only ever done again on a larger crop, so this way no crop is encoded twice.
        crop = min(waiting, key=_side)
        indices = waiting.pop(crop)
        found = _masks_in(sam, pixels, crop, [prompts[index] for index in indices], grid.tile)
        for index, mask in zip(indices, found, strict=True):
            if mask.area or index not in masks:
                masks[index] = mask
            if not mask.area or prompts[index].box is not None:
                continue
            box = spans.body(spans.from_runs(mask.runs, grid.size[0]))
            if seams.is_cut(box, crop, grid.size):
                x0, y0, x1, y1 = _extent(prompts[index], grid.size)
                both = min(x0, box[0]), min(y0, box[1]), max(x1, box[2]), max(y1, box[3])
                larger = grid.around(both, 2 * _side(crop))
                if _side(larger) <= longest:
                    waiting[larger].append(index)
    return [masks[index] for index in range(len(prompts))]


def _masks_in(sam: Sam, pixels: np.ndarray, crop: Rect, prompts: list[Prompt], tile: int) -> list[Mask]:
    (left, top, right, bottom), size = crop, (pixels.shape[0], pixels.shape[1])
    step = math.ceil(_side(crop) / max(tile, _LONGEST_CROP))
    part = _cut_out(pixels, crop, step)
    x, inner = prepare_image(sam, part, swap=sam.image_format != "RGB")
    with memory.MODEL:
        features, frame = forks.embed(sam, x)[0], frame_of(sam, inner, part.shape[:2])
    if step == 1:
        return start_masks(sam, features, frame, prompts, (left, top), size)()

    def thinned(x: float, y: float) -> tuple[float, float]:
        return (x - left) / step, (y - top) / step

    def shrunk(prompt: Prompt) -> Prompt:
        box = None if prompt.box is None else (*thinned(*prompt.box[:2]), *thinned(*prompt.box[2:]))
        return Prompt(box, tuple((*thinned(x, y), label) for x, y, label in prompt.points))

    def enlarged(mask: Mask, prompt: Prompt) -> Mask:
        own = spans.placed(spans.from_runs(mask.runs, len(part)), crop, step)
        return replace(
            mask,
            runs=spans.to_runs(own, size),
            area=spans.area(own),
            bbox=spans.bbox(own),
            point_coords=[[x, y] for x, y, label in prompt.points if label],
            crop_box=[left, top, right - left, bottom - top],
            prompt=prompt,
        )

    return list(map(enlarged, start_masks(sam, features, frame, list(map(shrunk, prompts)))(), prompts))
