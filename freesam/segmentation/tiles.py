"""`--tile`: segmenting a large image in overlapping crops."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from freesam.masks import spans
from freesam.masks.records import Box, Mask, Prompt
from freesam.masks.spans import Rect
from freesam.models.segmenter import Segmenter
from freesam.segmentation import seams
from freesam.segmentation.no_data import find_objects
from freesam.segmentation.prompted import QueuedMasks
from freesam.segmentation.settings import AutomaticSettings

_CONTEXT = 1.5  # a crop made for one prompt is at least this many times as long as the prompt
_LONGEST_CROP = 4096  # a longer one is subsampled. SAM's masks have only 256 logits per side anyway.


class Tiling:
    """Prompts and masks are in the whole image's pixels."""

    def __init__(self, segmenter: Segmenter, pixels: np.ndarray, tile: int, overlap: int) -> None:
        self.segmenter, self.pixels = segmenter, pixels
        self.grid = _Grid((pixels.shape[0], pixels.shape[1]), tile, overlap)

    def find_masks(self, settings: AutomaticSettings, no_data: np.ndarray | None = None) -> list[Mask]:
        found = {}
        for rect in self.grid.tiles():
            missing = None if no_data is None else _cut_out(no_data, rect)
            masks = find_objects(self.segmenter, _cut_out(self.pixels, rect), missing, settings)
            found[rect] = list(seams.pieces_of(masks, rect, self.grid.size))
        return seams.merge(found, self.grid.size)

    @torch.no_grad()
    def prompted(self, prompts: Sequence[Prompt]) -> list[Mask]:
        """One mask per prompt. A point's mask that reaches the side of its crop gets a larger crop."""
        grid = self.grid
        waiting: dict[Rect, list[int]] = defaultdict(list)
        for index, prompt in enumerate(prompts):
            waiting[grid.crop_for(_extent(prompt, grid.size))].append(index)
        masks: dict[int, Mask] = {}
        while waiting:
            # A mask is only ever redone on a larger crop, so this order encodes no crop twice.
            crop = min(waiting, key=_side)
            indices = waiting.pop(crop)
            found, input_side = self._masks_in(crop, [prompts[index] for index in indices])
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
                    if _side(larger) <= min(grid.size) * input_side:  # or a strip would be resized to nothing
                        waiting[larger].append(index)
        return [masks[index] for index in range(len(prompts))]

    def _masks_in(self, crop: Rect, prompts: list[Prompt]) -> tuple[list[Mask], int]:
        """The masks, and the side of the model's input."""
        (left, top, right, bottom), size = crop, self.grid.size
        step = math.ceil(_side(crop) / max(self.grid.tile, _LONGEST_CROP))
        part = _cut_out(self.pixels, crop, step)
        (embedding,) = self.segmenter.embed([part])
        if step == 1:
            queued = QueuedMasks(self.segmenter, embedding, prompts, (left, top), size)
            return queued.wait(), embedding.frame.side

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
                bbox=spans.bbox(own),
                point_coords=[[x, y] for x, y, label in prompt.points if label],
                crop_box=[left, top, right - left, bottom - top],
                prompt=prompt,
            )

        small = QueuedMasks(self.segmenter, embedding, list(map(shrunk, prompts))).wait()
        return list(map(enlarged, small, prompts)), embedding.frame.side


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
        """A crop of at least this side. Sizes and positions are quantized, so neighbours share a crop."""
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
