"""Running batches of prompts through the decoder: small ones as CUDA graphs, large ones in planned chunks."""

import contextlib
import itertools
import math
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from freesam.kernels import dispatch
from freesam.kernels.decoder_operands import Image
from freesam.kernels.mask_frame import Frame
from freesam.kernels.plans import Planned
from freesam.kernels.precompile import compile_kernels
from freesam.kernels.transfer import to_device
from freesam.layers.base import Layer
from freesam.layers.graph import CAPTURING, GraphCache, can_replay, may_capture
from freesam.models.decoder import network, suitability
from freesam.models.decoder.prompts import Prompts, pack, token_centres
from freesam.models.decoder.variants import StabilityFallback, Wanted, is_sam2, own_tokens

_LENGTHS = 8, 16, 32, 64  # that a prompt is padded to on a GPU, the decoder's own tokens included
MOST_TOKENS = _LENGTHS[-1]
_GRAPH_TOKENS = 128  # in a batch. A larger one's graph would keep too much memory.
_GRAPHS = 8
_PART_TOKENS = 1024  # 128 clicks, which need 1.3 GB

T = TypeVar("T")
Use = Callable[[Tensor, Tensor], T]
"""A callback for logits and scores that are only valid for work that it queues on the current stream."""


class Request(NamedTuple):
    """One image's prompts."""

    features: Tensor  # [1, C, h, w]
    skips: tuple[Tensor, ...]
    prompts: Prompts


def copies(logits: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
    layout = torch.contiguous_format
    return logits.clone(memory_format=layout), scores.clone(memory_format=layout)


def _power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()


class Runner:
    """One decoder's cached state, valid until its modules or their tensors change."""

    def __init__(self, sam: Any) -> None:
        self.watch = suitability.DecoderWatch(sam)
        self.unsupported_reason = suitability.unsupported_reason(sam)
        self._positions: Tensor | None = None
        self._cache = GraphCache(_GRAPHS)
        self._planned = Planned(network.transform, dispatch.backend)
        self._is_compiled = False

    def positions(self, sam: Any) -> Tensor:
        """The positional encoding [h w, C] of the image tokens."""
        with CAPTURING if self._positions is None else contextlib.nullcontext():
            if self._positions is None:
                with torch.inference_mode(False), torch.no_grad():
                    centres = token_centres(sam.prompt_encoder.image_embedding_size)
                    encoded = network.embed(sam, centres.to(sam.device))[0]
                if encoded.is_cuda:
                    torch.cuda.current_stream(encoded.device).synchronize()  # other streams will read it
                self._positions = encoded
        return self._positions

    @staticmethod
    def rehearse(sam: Any, features: Tensor, skips: tuple[Tensor, ...]) -> None:
        """Call every kernel that any prompt needs, so that no later click waits for a compiler."""
        encoder, decoder = sam.prompt_encoder, sam.mask_decoder
        mask = features.new_zeros((1, 1, *encoder.mask_input_size))
        tokens = _image_tokens(sam, features, mask if is_sam2(decoder) else None)
        image, choices = Image(tokens, tokens[0]), [slice(None), slice(1), slice(1, None)]
        for length, masks in itertools.product(_LENGTHS, choices[: 1 + decoder.num_mask_tokens]):
            network.run(sam, tokens.new_zeros((1, length, 4)), image, skips, Wanted(masks), -math.inf)
        side = max(*encoder.input_image_size, *encoder.mask_input_size)
        for threshold in (0.0, None):
            frame = Frame(side, (side, side), (side, side), direct=is_sam2(decoder))
            dispatch.backend(mask.device).enlarge(mask[0], frame, threshold)

    def _compile(self, sam: Any, features: Tensor, skips: tuple[Tensor, ...]) -> None:
        if features.is_cuda and not self._is_compiled:
            compile_kernels(partial(self.rehearse, sam, features, skips), features.device)
            self._is_compiled = True

    def replay(
        self,
        sam: Any,
        features: Tensor,
        skips: tuple[Tensor, ...],
        prompts: Prompts,
        wanted: Wanted,
        use: Use[T],
        *,
        capture: bool = False,
    ) -> T | None:
        """`use` of the results of a CUDA graph, or None if there is none for this batch."""
        batch, length, masked = prompts.size(), padded_length(sam, prompts), prompts.masks is not None
        rounded = _power_of_two(batch)
        kind = masked, _own_masks(prompts) is not None, wanted.fallback
        key = rounded, length, kind, features.device, features.shape
        graph = self._cache.graphs.get(key)
        if graph is None and not (capture and may_capture()):
            return None
        if rounded * length > _GRAPH_TOKENS or not can_replay(features.device):
            return None
        packed = pack(prompts, sam, length)
        image = _image_tokens(sam, features, prompts.masks) if masked else features
        if graph is None:
            examples = (
                x[:1].to(image.device, torch.float32).expand(_power_of_two(len(x)), *x.shape[1:])
                for x in (packed, image, *skips)
            )
            run = partial(self._run_all, sam, wanted.fallback)
            if (graph := self._cache.capture(key, run, *examples)) is None:
                return None
        with graph.turn():
            for room, given in zip(graph.inputs, (packed, image, *skips), strict=True):
                # Spare rows keep an earlier prompt, and their results are dropped.
                rows = given.shape[0]
                (room if room.shape[0] == rows else room[:rows]).copy_(given, non_blocking=True)
            graph.replay()
            logits, scores = graph.outputs
            return use(logits[:batch, wanted.masks], scores[:batch, wanted.masks])

    def _run_all(
        self, sam: Any, fallback: StabilityFallback | None, prompts: Tensor, image: Tensor, *skips: Tensor
    ) -> tuple[Tensor, ...]:
        """image: its tokens, or an embedding that has no mask prompt."""
        image_tokens = image if image.ndim == 3 else _image_tokens(sam, image, None)
        placed, every = Image(image_tokens, self.positions(sam)), Wanted(slice(None), fallback)
        return network.run(sam, prompts, placed, skips, every, -math.inf)[:2]

    def decode(
        self,
        sam: Any,
        features: Tensor,
        skips: tuple[Tensor, ...],
        prompts: Prompts,
        wanted: Wanted,
        floor: float,
    ) -> tuple[Tensor, Tensor]:
        """As `network.run`, for features [1, C, h, w] and one prompt or more."""
        device, batch = features.device, prompts.size()
        triton = dispatch.backend(device).uses_triton
        if triton:
            self._compile(sam, features, skips)
        positions = self.positions(sam)  # before a capture, whose rehearsal would not compute them
        if triton and (replayed := self.replay(sam, features, skips, prompts, wanted, copies, capture=True)):
            return replayed
        length = padded_length(sam, prompts) if triton else length_of(sam, prompts)
        # One prompt at a time fits in a CPU's cache, and keeps its matmuls' accumulation order fixed.
        size = _PART_TOKENS // length if triton else 1 if device.type == "cpu" else 32
        own_masks, packed = _own_masks(prompts), _uploaded(pack(prompts, sam, length), device)
        shared = _image_tokens(sam, features, prompts.masks) if own_masks is None else None

        def run(start: int) -> tuple[Tensor, Tensor]:
            part = slice(start, start + size)
            image_tokens = shared if own_masks is None else _image_tokens(sam, features, own_masks[part])
            assert image_tokens is not None
            image, planned = Image(image_tokens, positions), self._planned if triton else None
            return network.run(sam, packed[part], image, skips, wanted, floor, (), planned)[:2]

        results = [run(start) for start in range(0, batch, size)]
        logits, scores = zip(*results, strict=True)
        return logits[0] if len(logits) == 1 else torch.cat(logits), torch.cat(scores)

    def decode_together(
        self, sam: Any, requests: Sequence[Request], wanted: Wanted, floor: float
    ) -> list[tuple[Tensor, Tensor]]:
        """As `decode` of each request, bit for bit. One image's few prompts would leave the GPU half idle.

        For the Triton kernels, and requests that `can_share` a batch.
        """
        self._compile(sam, *requests[0][:2])
        results: dict[int, tuple[Tensor, Tensor]] = {}
        for length, places in _shared_batches(sam, [request.prompts for request in requests]):
            features, skips, prompts = zip(*(requests[place] for place in places), strict=True)
            counts, device = [one.size() for one in prompts], features[0].device
            packed = _uploaded(torch.cat([pack(one, sam, length) for one in prompts]), device)
            owners = to_device(np.repeat(np.arange(len(counts)), counts), device)
            tokens = _image_tokens(sam, torch.cat(features), None).index_select(0, owners)
            image = Image(tokens, self.positions(sam))
            levels = tuple(map(torch.cat, zip(*skips, strict=True)))
            logits, scores, _ = network.run(sam, packed, image, levels, wanted, floor, counts, self._planned)
            results.update(
                zip(places, zip(logits.split(counts), scores.split(counts), strict=True), strict=True)
            )
        return [results[place] for place in range(len(requests))]


def can_share(sam: Any, request: Request) -> bool:
    features, _, prompts = request
    is_plain = len(features) == 1 and prompts.masks is None and all(x is None or x.is_cpu for x in prompts)
    length = padded_length(sam, prompts)
    return is_plain and length <= MOST_TOKENS and 0 < prompts.size() * length <= _PART_TOKENS


def _shared_batches(sam: Any, prompts: Sequence[Prompts]) -> list[tuple[int, list[int]]]:
    """Each one's padded length, and the places of its images. Padding further would change the results."""
    batches: list[tuple[int, list[int]]] = []
    used = 0
    for length, place in sorted((padded_length(sam, one), place) for place, one in enumerate(prompts)):
        tokens = length * prompts[place].size()
        if not batches or batches[-1][0] != length or used + tokens > _PART_TOKENS:
            batches.append((length, []))
            used = 0
        batches[-1][1].append(place)
        used += tokens
    return batches


def length_of(sam: Any, prompts: Prompts) -> int:
    """A prompt's tokens, with the decoder's own."""
    return own_tokens(sam.mask_decoder) + prompts.tokens()


def padded_length(sam: Any, prompts: Prompts) -> int:
    return max(_LENGTHS[0], _power_of_two(length_of(sam, prompts)))


def _uploaded(packed: Tensor, device: torch.device) -> Tensor:
    """Unlike `to`, without waiting for the work that is queued on a GPU."""
    return to_device(packed.numpy(), device) if packed.is_cpu else packed.to(device)


def _own_masks(prompts: Prompts) -> Tensor | None:
    """The mask prompts, unless there are none or all prompts share one."""
    return prompts.masks if prompts.masks is not None and prompts.masks.shape[:-3].numel() > 1 else None


def _image_tokens(sam: Any, features: Tensor, masks: Tensor | None) -> Tensor:
    """The embedding plus the mask prompts' embedding, or the "no mask" one: [B or 1, h w, C]."""
    encoder = sam.prompt_encoder
    if masks is None:
        dense = encoder.no_mask_embed.weight[None]
    else:
        masks = masks.to(features.device, torch.float32).reshape(-1, 1, *masks.shape[-2:])
        if is_sam2(sam.mask_decoder):  # whose generator may give thousands
            dense = network.embed_masks(sam, masks)
        else:  # One at a time, because the batch size would change the convolutions' algorithm.
            dense = torch.cat([encoder.mask_downscaling(one) for one in masks.split(1)]).flatten(2).mT
    rows = features.flatten(2).mT
    return torch.add(rows, dense, out=dense.new_empty((max(len(rows), len(dense)), *rows.shape[1:])))


_of_other_models: "weakref.WeakKeyDictionary[Any, dict[Any, Any]]" = weakref.WeakKeyDictionary()


def _cache_of(sam: Any) -> dict[Any, Any]:
    return sam.cache if isinstance(sam, Layer) else _of_other_models.setdefault(sam, {})


def last_runner(sam: Any) -> Runner | None:
    """The model's runner as it was at the last call: the model may have changed since."""
    return _cache_of(sam).get("decoder")


def runner_of(sam: Any) -> Runner:
    """The model's runner, which all its predictors and threads share."""
    runner = last_runner(sam)
    if runner is None or not runner.watch.is_current(sam):
        runner = _cache_of(sam)["decoder"] = Runner(sam)
    return runner
