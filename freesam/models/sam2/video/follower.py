"""One frame's step for any number of objects, and the steps that prompts need."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from freesam import memory
from freesam.errors import FreesamError
from freesam.kernels import dispatch
from freesam.kernels.memory_operands import GROUP, POINTER_TOKENS
from freesam.kernels.precompile import compile_kernels
from freesam.kernels.transfer import to_device
from freesam.layers.base import has_hooks
from freesam.layers.graph import CAPTURING, GraphCache, can_replay
from freesam.layers.linear import WEIGHT_DTYPES
from freesam.layers.watch import Watch, parts_of
from freesam.models.decoder.prompts import Prompts
from freesam.models.decoder.runner import runner_of
from freesam.models.sam2.layouts import VIDEO_PARTS
from freesam.models.sam2.model import Sam2
from freesam.models.sam2.segmenter import Sam2Segmenter
from freesam.models.sam2.video.attention import MemoryAttention
from freesam.models.sam2.video.encoder import MemoryEncoder
from freesam.models.sam2.video.heads import Features, Found, Heads
from freesam.models.sam2.video.recall import POINTERS, RECENT, Recall
from freesam.models.sam2.video.weights import MEMORY_WIDTH, Weights

_BATCH = 8  # objects at a time. Each needs about 100 MiB, and more would be no faster.
_GRAPHS = 3
_PATIENCE = 16  # steps without a graph before one replaces another: streams that take turns must not thrash
HOLE_AREA = 8  # the largest that Meta's video predictor fills, in the low-resolution logits


class Tracked(NamedTuple):
    """`Found`, and the memory [B, h w, 64] that is made of it."""

    logits: Tensor
    pointer: Tensor
    presence: Tensor
    memory: Tensor


class Follower:
    """A model's video parts, valid until its tensors change. Call it under `plain_arithmetic`.

    The model keeps it, so it takes the model at each call and holds no reference back.
    """

    def __init__(self, model: Sam2) -> None:
        device, precision = model.device, model.image_encoder.precision
        self.runner, self._watch = runner_of(model), Watch(parts_of(model, VIDEO_PARTS))
        self.dtype = dispatch.activation_dtype(WEIGHT_DTYPES[precision], device)
        if device.type == "cpu":
            self.dtype = torch.float32
        weights = Weights(model.video_tensors(), self.dtype)
        self.attention = MemoryAttention(weights, model.image_size // 16, rounded=precision == "int8")
        self.encoder, self.heads = (
            MemoryEncoder(weights, model.image_size),
            Heads(model, self.runner, weights),
        )
        self._graphs = GraphCache(_GRAPHS)
        self._misses = 0

    def is_current(self, model: Sam2) -> bool:
        return self.runner is runner_of(model) and self._watch.is_current(parts_of(model, VIDEO_PARTS))

    def rehearse(self, model: Sam2) -> None:
        """Call every kernel that a video needs, for `compile_kernels`: together they compile far sooner."""
        segmenter, kernels, side = Sam2Segmenter(model), dispatch.backend(model.device), model.image_size
        square = segmenter.prepare_frame(np.zeros((side, side, 3), np.uint8))
        fine, middle, coarse = model.image_encoder.encode(square.to(self.dtype))
        features = Features(coarse.flatten(0, 2), fine, middle)
        found = self.heads.given(model, features, square[:, :1])
        self.clicked(model, features, Prompts(boxes=torch.zeros(1, 4)).with_boxes_as_points(), None, None)
        (remembered,) = self.encoder(features.coarse, found.logits, found.presence)
        self._run_once(model, features, [Recall([(RECENT, remembered)], [(0, found.pointer)])])
        kernels.small_regions(found.logits > 0, HOLE_AREA)
        kernels.enlarge(found.logits[0], segmenter.frame((side, side)), 0.0)

    def clicked(
        self, model: Sam2, features: Features, prompt: Prompts, recall: Recall | None, before: Tensor | None
    ) -> Found:
        """One object from its points, in the input's pixels.

        recall: None on a frame that the object has not been tracked through.
        before: the logits that the points correct.
        """
        if recall is None:
            image = features.coarse + model.no_mem_embed
        else:
            image = self.attention(features.coarse, *self._gathered([recall]))
        prompt = prompt._replace(masks=None if before is None else before.clamp(-32, 32))
        return self.heads(model, image, features, prompt, multimask=prompt.tokens() <= 2)

    def step(self, model: Sam2, features: Features, recalls: Sequence[Recall]) -> Tracked:
        """Find the objects and remember them. The host does not wait for a GPU."""
        # Only our kernels give the same result in any batch, and read its layout without the host.
        batched = dispatch.backend(model.device).uses_triton and not self.runner.unsupported_reason
        size, run = (_BATCH, self._replay) if batched else (1, self._run_once)
        with memory.OBJECTS:
            parts = [run(model, features, recalls[at : at + size]) for at in range(0, len(recalls), size)]
            return parts[0] if len(parts) == 1 else Tracked(*map(torch.cat, zip(*parts, strict=True)))

    def _run(self, model: Sam2, memories: Tensor, layout: Tensor, *levels: Tensor) -> Tracked:
        features = Features(*levels)
        image = self.attention(features.coarse, memories, layout)
        found = self.heads(model, image, features, self.heads.no_points, multimask=True)
        return Tracked(*found, self.encoder(features.coarse, found.logits, found.presence))

    def _run_once(self, model: Sam2, features: Features, recalls: Sequence[Recall]) -> Tracked:
        return self._run(model, *self._gathered(recalls), *features)

    def _replay(self, model: Sam2, features: Features, recalls: Sequence[Recall]) -> Tracked:
        key, graph = (len(recalls), _room_for(recalls)), None
        if can_replay(model.device) and (graph := self._graphs.graphs.get(key)) is None:
            self._misses += 1
            if len(self._graphs.graphs) < _GRAPHS or self._misses >= _PATIENCE:
                self._misses, run = 0, partial(self._run, model)
                graph = self._graphs.capture(key, run, *self._gathered(recalls), *features)
        if graph is None:
            return self._run_once(model, features, recalls)
        with graph.turn():
            _, layout = self._gathered(recalls, graph.inputs[0])
            for room, given in zip(graph.inputs[1:], (layout, *features), strict=True):
                room.copy_(given)
            graph.replay()
            return Tracked(*(output.clone() for output in graph.outputs))

    def _gathered(self, recalls: Sequence[Recall], out: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The objects' memory tokens and their layout, as `MemoryAttention` takes them."""
        (frames, pointers), first = _room_for(recalls), self.heads.no_pointer
        if out is None:
            room = frames * self.attention.side**2 + pointers * POINTER_TOKENS
            out = first.new_empty((len(recalls), -(-room // GROUP) * GROUP, MEMORY_WIDTH), dtype=self.dtype)
        layout = np.zeros((len(recalls), 2 + frames + pointers), np.float32)
        for index, recall in enumerate(recalls):
            row = len(recall.memories), len(recall.pointers), *(age for part in recall for age, _ in part)
            layout[index, : len(row)] = row
            parts = [one.to(out, non_blocking=True) for _, one in recall.memories]
            if recall.pointers:
                parts.append(torch.cat([one for _, one in recall.pointers]).to(out).view(-1, MEMORY_WIDTH))
            torch.cat(parts, out=out[index, : sum(map(len, parts))])
        return out, to_device(layout, out.device)


def _room_for(recalls: Sequence[Recall]) -> tuple[int, int]:
    """For memories and pointers. Unused room costs no time, and lets one graph serve from the first frame on,
    and through a few corrections."""
    prompted = max(sum(age == RECENT for age, _ in recall.memories) for recall in recalls)
    prompted += -prompted % 4
    return prompted + RECENT, prompted + POINTERS


def follower_of(model: Any) -> Follower:
    """The model's follower, which all its trackers and threads share."""
    if not isinstance(model, Sam2):
        raise FreesamError(
            f"tracking needs a SAM 2, such as sam2.1_hiera_base_plus, not {type(model).__name__}"
        )
    if (follower := model.cache.get("follower")) is None or not follower.is_current(model):
        with CAPTURING:
            follower = Follower(model)
            is_plain = not (follower.runner.unsupported_reason or has_hooks(model.image_encoder))
            if is_plain and model.device.type == "cuda" and dispatch.backend(model.device).uses_triton:
                follower.runner.positions(model)  # which is kept, and so must really be computed
                compile_kernels(partial(follower.rehearse, model), model.device)
            if model.device.type == "cuda":
                torch.cuda.current_stream(model.device).synchronize()  # other streams will read what it keeps
            model.cache["follower"] = follower
    return follower


def square_mask(mask: Tensor, side: int) -> Tensor:
    """A mask [H, W] as 0 and 1 in the model's input, [1, 1, side, side]."""
    square = F.interpolate(mask[None, None].float(), (side, side), mode="bilinear", antialias=True)
    return (square >= 0.5).float()
