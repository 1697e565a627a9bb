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
from freesam.masks.edges import Edges, header_size
from freesam.masks.packed import PackedBatch, PackedMasks
from freesam.masks.records import Mask, Prompt
from freesam.models.decoder.prompts import Prompts
from freesam.models.segmenter import Decoded, Embedding, Segmenter

_AT_ONCE = 16  # the most that one of the decoder's CUDA graphs takes
_EDGES_PER_COLUMN = 8  # the buffer's size; a more ragged mask is encoded again
_FIRST_BATCHES = 4  # of an image, that are decoded with other images'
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
    return _decode_best(segmenter, [embedding], [prompts], corner)[0]


def decode_first(
    segmenter: Segmenter, embeddings: Sequence[Embedding], prompts: Sequence[Sequence[Prompt]]
) -> list[list[Decoded]]:
    """For `QueuedMasks`, the first batches of each image's prompts, which are usually all of them."""
    firsts = [
        [[own[place] for place in batch] for batch in _batches(own)[:_FIRST_BATCHES]] for own in prompts
    ]
    owners = [embedding for embedding, batches in zip(embeddings, firsts, strict=True) for _ in batches]
    decoded = iter(_decode_best(segmenter, owners, list(itertools.chain(*firsts)), (0, 0)))
    return [[next(decoded) for _ in batches] for batches in firsts]


def _decode_best(
    segmenter: Segmenter,
    embeddings: Sequence[Embedding],
    prompts: Sequence[Sequence[Prompt]],
    corner: tuple[int, int],
) -> list[Decoded]:
    # One point is ambiguous (a sleeve, a shirt, a person), so the model offers several masks.
    kinds, results = [_shape(own[0]) == (1, False) for own in prompts], {}
    for ambiguous in sorted(set(kinds)):
        images = [index for index, kind in enumerate(kinds) if kind == ambiguous]
        batches = [_tensors(prompts[index], embeddings[index].frame, corner) for index in images]
        decoded = segmenter.decode([embeddings[index] for index in images], batches, ambiguous)
        for index, (logits, scores, threshold) in zip(images, decoded, strict=True):
            if ambiguous:
                scores, best = scores.max(1, keepdim=True)
                logits = logits.take_along_dim(best[..., None, None], 1)
            results[index] = Decoded(logits.float(), scores.float(), threshold)
    return [results[index] for index in range(len(prompts))]


def _tensors(prompts: Sequence[Prompt], frame: Frame, corner: tuple[int, int]) -> Prompts:
    def placed(xy: np.ndarray) -> np.ndarray:
        return frame.to_input(xy.reshape(len(prompts), -1, 2) - corner)

    batch, first = Prompts(), prompts[0]
    if first.points:
        points = np.array([prompt.points for prompt in prompts])
        batch = Prompts(*map(torch.from_numpy, (placed(points[..., :2]), points[..., 2].astype(np.float32))))
    if first.box is not None:
        boxes = placed(np.array([prompt.box for prompt in prompts]))
        batch = batch._replace(boxes=torch.from_numpy(boxes.reshape(-1, 4)))
    return batch


def _shape(prompt: Prompt) -> tuple[int, bool]:
    return len(prompt.points), prompt.box is not None


def _batches(prompts: Sequence[Prompt]) -> list[list[int]]:
    """The places of the prompts that are decoded together."""
    shape_at = list(map(_shape, prompts)).__getitem__
    order = sorted(range(len(prompts)), key=shape_at)
    groups = [list(group) for _, group in itertools.groupby(order, shape_at)]
    return [alike[start : start + _AT_ONCE] for alike in groups for start in range(0, len(alike), _AT_ONCE)]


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
        first: Sequence[Decoded] = (),
        sleeps: bool = True,
    ) -> None:
        """first: this image's result from `decode_first`. sleeps: as for `Download`."""
        self._frame, self._corner, self._size = embedding.frame, corner, size or embedding.frame.size
        self._kernels, self._prompts = dispatch.backend(segmenter.device), prompts
        self._finished: list[PackedBatch] = []
        self._under_way: list[tuple[list[int], Decoded, Download]] = []
        for places, ready in itertools.zip_longest(_batches(prompts), first):
            decoded = ready or decode_best(segmenter, embedding, [prompts[place] for place in places], corner)
            self._under_way.append((places, decoded, self._download(decoded, sleeps)))
            if len(self._under_way) > _BATCHES_UNDER_WAY:
                self._finished.append(self._finish(*self._under_way.pop(0)))

    def is_done(self) -> bool:
        return all(download.is_done() for *_, download in self._under_way)

    def wait(self) -> list[Mask]:
        return self.wait_packed().unpack(self._prompts)

    def wait_packed(self) -> PackedMasks:
        batches = self._finished + [self._finish(*batch) for batch in self._under_way]
        return PackedMasks(batches, [*self._corner, *self._frame.size[::-1]], self._size)

    def _edges(self, decoded: Decoded, capacity: int | None) -> Tensor:
        place = Place(self._corner[1], self._corner[0], self._size[0])
        return self._kernels.edges(decoded.logits[:, 0], self._frame, decoded.threshold, 1.0, place, capacity)

    def _download(self, decoded: Decoded, sleeps: bool) -> Download:
        logits, scores, _ = decoded
        capacity = _EDGES_PER_COLUMN * len(logits) * self._frame.size[1] if logits.is_cuda else None
        # One copy, since each costs the thread that feeds the GPU a tenth of a millisecond.
        bits = scores[:, 0].view(torch.int32).long()  # not through float64, which MPS lacks
        return Download(torch.cat([bits, self._edges(decoded, capacity)]), sleeps=sleeps)

    def _finish(self, places: list[int], decoded: Decoded, download: Download) -> PackedBatch:
        count, (numbers,) = len(places), download.wait()
        scores, numbers = numbers[:count].astype(np.int32).view(np.float32), numbers[count:]
        require_finite(scores)
        if header_size(count) + numbers[0] > len(numbers):
            (numbers,) = to_numpy(self._edges(decoded, None))
        return PackedBatch(places, scores, Edges.of(numbers, count))
