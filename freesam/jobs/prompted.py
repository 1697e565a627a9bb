"""From an embedding and prompts to masks as run lengths, without waiting for the GPU."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from freesam.errors import FreesamError
from freesam.io.records import Mask, Prompt
from freesam.io.rle import run_lengths
from freesam.kernels import dispatch
from freesam.kernels.mask_frame import Frame, Place
from freesam.kernels.transfer import Download, to_numpy
from freesam.models.decoder import Prompts, decode, has_candidates
from freesam.stock import Sam

_AT_ONCE = 16  # the most that one of the decoder's CUDA graphs takes
_EDGES_A_COLUMN = 8  # room is made for these; a mask that is more ragged is encoded again
_PARTS_UNDER_WAY = 8  # each holds its logits on the device


def start_masks(
    sam: Sam,
    features: Tensor,
    frame: Frame,
    prompts: Sequence[Prompt],
    corner: tuple[int, int] = (0, 0),
    size: tuple[int, int] | None = None,
) -> Callable[[], list[Mask]]:
    """Queue the work for one mask a prompt, and give a function, for any thread, that waits for them.

    The embedding is of a crop whose top left is `corner` (X, Y) in an image of `size` (H, W), by default of
    the whole image. Prompts and masks are in the image's pixels.
    """
    crop = _Crop(sam, features, frame, corner, size or frame.size)

    def shape(index: int) -> tuple[int, bool]:
        return len(prompts[index].points), prompts[index].box is not None

    order, masks = sorted(range(len(prompts)), key=shape), []
    waiting: list[Callable[[], list[Mask]]] = []
    for _, group in itertools.groupby(order, shape):
        alike = [prompts[index] for index in group]
        for start in range(0, len(alike), _AT_ONCE):
            waiting.append(crop.start(alike[start : start + _AT_ONCE]))
            if len(waiting) > _PARTS_UNDER_WAY:
                masks += waiting.pop(0)()

    def wait() -> list[Mask]:
        found = masks + [mask for part in waiting for mask in part()]
        return [found[place] for place in np.argsort(order)]

    return wait


class _Crop:
    def __init__(
        self, sam: Sam, features: Tensor, frame: Frame, corner: tuple[int, int], size: tuple[int, int]
    ) -> None:
        self.sam, self.features, self.frame, self.corner, self.size = sam, features, frame, corner, size
        self.kernels = dispatch.part("masks", features.device)

    def _resized(self, coordinates: Any, count: int) -> Tensor:
        scale = np.divide(self.frame.input_size, self.frame.size)[::-1]
        inside = np.reshape(coordinates, (count, -1, 2)) - self.corner
        return torch.from_numpy((inside * scale).astype(np.float32))

    def _edges(self, logits: Tensor, capacity: int | None) -> tuple[Tensor, Tensor]:
        place = Place(self.corner[1], self.corner[0], self.size[0])
        return self.kernels.edges(logits, self.frame, self.sam.mask_threshold, place, capacity)

    def start(self, prompts: list[Prompt]) -> Callable[[], list[Mask]]:
        """The prompts are of one shape."""
        batch, count = Prompts(), len(prompts)
        if prompts[0].points:
            points = np.array([prompt.points for prompt in prompts])
            labels = torch.from_numpy(points[..., 2].astype(np.float32))
            batch = Prompts(self._resized(points[..., :2], count), labels)
        if prompts[0].box is not None:
            batch = batch._replace(boxes=self._resized([prompt.box for prompt in prompts], count))
        # One point is ambiguous (a sleeve, a shirt, a person), so SAM offers several masks.
        ambiguous = len(prompts[0].points) == 1 and prompts[0].box is None and has_candidates(self.sam)
        logits, scores = decode(self.sam, self.features, batch, ambiguous)
        if ambiguous:
            scores, best = scores.max(1, keepdim=True)
            logits = logits.take_along_dim(best[..., None, None], 1)
        logits = logits[:, 0].float()
        measures = self.kernels.measure(logits, self.frame, self.sam.mask_threshold, 1.0)
        capacity = _EDGES_A_COLUMN * count * self.frame.size[1] if logits.is_cuda else None
        edges, counts = self._edges(logits, capacity)
        # One copy, since each costs the thread that feeds the GPU a tenth of a millisecond.
        bits = scores[:, 0].float().view(torch.int32).long()  # not through float64, which MPS lacks
        download = Download(torch.cat([bits, counts, measures.flatten(), edges]))
        return partial(self._finish, prompts, logits, download)

    def _finish(self, prompts: list[Prompt], logits: Tensor, download: Download) -> list[Mask]:
        count = len(prompts)
        bits, counts, measures, edges = np.split(download.wait()[0], [count, 2 * count, 9 * count])
        scores, measures = bits.astype(np.int32).view(np.float32), measures.reshape(count, 7)
        if not np.isfinite(scores).all():
            raise FreesamError("the model's output is NaN: its weights may be damaged")
        if counts.sum() > len(edges):
            edges, counts = to_numpy(*self._edges(logits, None))
        (left, top), masks = self.corner, []
        rows = zip(
            prompts, scores.tolist(), measures.tolist(), np.split(edges, counts.cumsum()), strict=False
        )
        for prompt, score, (sure, area, possible, x0, y0, x1, y1), own in rows:
            masks.append(
                Mask(
                    run_lengths(own, self.size[0] * self.size[1]),
                    area,
                    bbox=[x0 + left, y0 + top, x1 - x0, y1 - y0] if area else [0, 0, 0, 0],
                    predicted_iou=score,
                    stability_score=float(np.float32(sure) / np.float32(possible or 1)),
                    point_coords=[[x, y] for x, y, label in prompt.points if label],
                    crop_box=[left, top, *self.frame.size[::-1]],
                    prompt=prompt,
                )
            )
        return masks
