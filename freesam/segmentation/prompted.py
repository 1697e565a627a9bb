"""From an embedding and prompts to one mask for each, without waiting for the GPU."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from freesam import memory
from freesam.errors import FreesamError
from freesam.kernels import dispatch
from freesam.kernels.mask_frame import Frame, Place
from freesam.kernels.transfer import Download, to_numpy
from freesam.masks.records import Mask, Prompt
from freesam.masks.rle import run_lengths
from freesam.models.decoder.prompts import Prompts
from freesam.models.segmenter import Decoded, Embedding, Segmenter

_AT_ONCE = 16  # the most that one of the decoder's CUDA graphs takes
_EDGES_PER_COLUMN = 8  # the buffer's size; a more ragged mask is encoded again
_BATCHES_UNDER_WAY = 8  # each holds its logits on the device


def require_finite(scores: np.ndarray) -> None:
    if not np.isfinite(scores).all():
        raise FreesamError("the model's output is NaN: its weights may be damaged")


def enlarged(logits: Tensor, frame: Frame, threshold: float | None) -> Tensor:
    """Logits [B, M, h, w] as [B, M, H, W]: bool, or with no threshold the logits."""
    with memory.PROMPTS:
        masks = dispatch.backend(logits.device).enlarge(logits.flatten(0, 1), frame, threshold)
    return masks.view(*logits.shape[:2], *frame.size)


def decode_best(
    segmenter: Segmenter, embedding: Embedding, prompts: Sequence[Prompt], corner: tuple[int, int] = (0, 0)
) -> Decoded:
    """One mask for each of these prompts, which all have as many points, and all a box or none.

    corner: X and Y of the embedded crop, in the pixels that the prompts are in.
    """

    def placed(xy: np.ndarray) -> Tensor:
        return torch.from_numpy(embedding.frame.to_input(xy.reshape(len(prompts), -1, 2) - corner))

    batch, first = Prompts(), prompts[0]
    if first.points:
        points = np.array([prompt.points for prompt in prompts])
        batch = Prompts(placed(points[..., :2]), torch.from_numpy(points[..., 2].astype(np.float32)))
    if first.box is not None:
        batch = batch._replace(boxes=placed(np.array([prompt.box for prompt in prompts])).flatten(1))
    # One point is ambiguous (a sleeve, a shirt, a person), so the model offers several masks.
    ambiguous = len(first.points) == 1 and first.box is None
    ((logits, scores, threshold),) = segmenter.decode([embedding], [batch], ambiguous)
    if ambiguous:
        scores, best = scores.max(1, keepdim=True)
        logits = logits.take_along_dim(best[..., None, None], 1)
    return Decoded(logits.float(), scores.float(), threshold)


class QueuedMasks:
    """Queues the work for one mask per prompt. Any thread may `wait` for them.

    The embedding is of a crop whose top left is `corner` (X, Y) in an image of `size` (H, W), by default of
    the whole image. Prompts and masks are in the image's pixels.
    """

    def __init__(
        self,
        segmenter: Segmenter,
        embedding: Embedding,
        prompts: Sequence[Prompt],
        corner: tuple[int, int] = (0, 0),
        size: tuple[int, int] | None = None,
    ) -> None:
        self._frame, self._corner, self._size = embedding.frame, corner, size or embedding.frame.size
        self._kernels = dispatch.backend(segmenter.device)
        self._masks: list[Mask] = []
        self._under_way: list[tuple[list[Prompt], Decoded, Download]] = []

        def shape(index: int) -> tuple[int, bool]:
            return len(prompts[index].points), prompts[index].box is not None

        self._order = sorted(range(len(prompts)), key=shape)
        for _, group in itertools.groupby(self._order, shape):
            alike = [prompts[index] for index in group]
            for start in range(0, len(alike), _AT_ONCE):
                batch = alike[start : start + _AT_ONCE]
                decoded = decode_best(segmenter, embedding, batch, corner)
                self._under_way.append((batch, decoded, self._download(decoded)))
                if len(self._under_way) > _BATCHES_UNDER_WAY:
                    self._masks += self._finish(*self._under_way.pop(0))

    def wait(self) -> list[Mask]:
        masks = self._masks + [mask for batch in self._under_way for mask in self._finish(*batch)]
        return [masks[place] for place in np.argsort(self._order)]

    def _edges(self, decoded: Decoded, capacity: int | None) -> tuple[Tensor, Tensor]:
        place = Place(self._corner[1], self._corner[0], self._size[0])
        return self._kernels.edges(decoded.logits[:, 0], self._frame, decoded.threshold, place, capacity)

    def _download(self, decoded: Decoded) -> Download:
        logits, scores, threshold = decoded
        measures = self._kernels.measure(logits[:, 0], self._frame, threshold, 1.0)
        capacity = _EDGES_PER_COLUMN * len(logits) * self._frame.size[1] if logits.is_cuda else None
        edges, counts = self._edges(decoded, capacity)
        # One copy, since each costs the thread that feeds the GPU a tenth of a millisecond.
        bits = scores[:, 0].view(torch.int32).long()  # not through float64, which MPS lacks
        return Download(torch.cat([bits, counts, measures.flatten(), edges]))

    def _finish(self, prompts: list[Prompt], decoded: Decoded, download: Download) -> list[Mask]:
        count = len(prompts)
        bits, counts, measures, edges = np.split(download.wait()[0], [count, 2 * count, 9 * count])
        scores, measures = bits.astype(np.int32).view(np.float32), measures.reshape(count, 7)
        require_finite(scores)
        if counts.sum() > len(edges):
            edges, counts = to_numpy(*self._edges(decoded, None))
        left, top = self._corner
        rows = zip(
            prompts, scores.tolist(), measures.tolist(), np.split(edges, counts.cumsum()), strict=False
        )
        return [
            Mask(
                run_lengths(own, self._size[0] * self._size[1]),
                bbox=[x0 + left, y0 + top, x1 - x0, y1 - y0] if area else [0, 0, 0, 0],
                predicted_iou=score,
                stability_score=float(np.float32(sure) / np.float32(possible or 1)),
                point_coords=[[x, y] for x, y, label in prompt.points if label],
                crop_box=[left, top, *self._frame.size[::-1]],
                prompt=prompt,
            )
            for prompt, score, (sure, area, possible, x0, y0, x1, y1), own in rows
        ]
