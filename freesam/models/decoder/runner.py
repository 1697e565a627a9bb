"""Running batches of prompts through the decoder: small ones as CUDA graphs, large ones in bounded parts."""

import math
import weakref
from typing import Any

import torch
from torch import Tensor

from freesam.kernels import dispatch
from freesam.kernels.ahead import compile_kernels
from freesam.kernels.decoder_operands import Image
from freesam.layers.base import Layer, stamp
from freesam.layers.graph import CAPTURING, Capture, tensors_of
from freesam.models.decoder import network, suitability
from freesam.models.decoder.prompts import Prompts, cell_centres, pack

MOST_TOKENS = 64  # in a prompt on a GPU, the decoder's own five included
_GRAPH_TOKENS = 128  # in a batch. Past that, the kernels take longer than their launches.
_GRAPHS = 8
_PART_TOKENS = 1024  # 128 clicks, which need 1.3 GB


def _power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()


class Runner:
    """What is kept for one model's decoder while its modules and their tensors stay where they are."""

    def __init__(self, sam: Any, parts: list[torch.nn.Module], fingerprint: list[object]) -> None:
        self.fingerprint, self.obstacle = fingerprint, suitability.obstacle(sam)
        self._alive = [tensor.detach() for tensor in tensors_of(parts)]  # so that no other takes an address
        self._positions: tuple[object, Tensor] | None = None
        self._graphs: dict[tuple[int, ...], Capture] = {}
        self._compiled: set[int] = set()

    def positions(self, sam: Any) -> Tensor:
        """The encoding [h w, C] of the cells' positions."""
        encoder = sam.prompt_encoder
        key = stamp(encoder.pe_layer.positional_encoding_gaussian_matrix), encoder.image_embedding_size
        if self._positions is None or self._positions[0] != key:
            with CAPTURING, torch.inference_mode(False), torch.no_grad():
                encoded = network.embed(sam, cell_centres(encoder.image_embedding_size).to(sam.device))[0]
                if encoded.is_cuda:
                    torch.cuda.current_stream(encoded.device).synchronize()  # other streams will read it
                self._positions, self._graphs = (key, encoded), {}
        return self._positions[1]

    def decode(
        self, sam: Any, features: Tensor, prompts: Prompts, masks: slice, floor: float
    ) -> tuple[Tensor, Tensor]:
        """As `network.run`, for features [1, C, h, w] and one prompt or more."""
        device, batch, positions = features.device, prompts.size(), self.positions(sam)
        length, triton = 1 + sam.mask_decoder.num_mask_tokens + prompts.tokens(), dispatch.uses_triton(device)
        length = max(8, _power_of_two(length)) if triton else length
        packed = pack(prompts, sam, length)
        on_gpu = triton and device.type == "cuda" and not torch.cuda.is_current_stream_capturing()
        if on_gpu and _power_of_two(batch) * length <= _GRAPH_TOKENS:
            return self._replay(sam, packed, _cells(sam, features, prompts.masks), positions, masks)
        # One prompt at a time stays in a CPU's cache, and its products' sums keep their order.
        size = _PART_TOKENS // length if triton else 1 if device.type == "cpu" else 32
        own_masks = (
            prompts.masks if prompts.masks is not None and prompts.masks.shape[:-3].numel() > 1 else None
        )
        shared = _cells(sam, features, prompts.masks) if own_masks is None else None
        packed = packed.to(device)

        def run(start: int) -> tuple[Tensor, Tensor]:
            part = slice(start, start + size)
            cells = shared if own_masks is None else _cells(sam, features, own_masks[part])
            assert cells is not None
            return network.run(sam, packed[part], Image(cells, positions), masks=masks, floor=floor)

        if on_gpu and length not in self._compiled:
            compile_kernels(lambda: run(0), device)
            self._compiled.add(length)
        results = [run(start) for start in range(0, batch, size)]
        logits, scores = zip(*results, strict=True)
        return logits[0] if len(logits) == 1 else torch.cat(logits), torch.cat(scores)

    def _replay(
        self, sam: Any, packed: Tensor, cells: Tensor, positions: Tensor, masks: slice
    ) -> tuple[Tensor, Tensor]:
        batch, rounded = len(packed), _power_of_two(len(packed))
        key = rounded, packed.shape[1], 1 if len(cells) == 1 else rounded
        graph = self._graphs.get(key) or self._capture(sam, key, packed, cells, positions)
        with graph.turn():
            # Spare rows keep an earlier prompt, and their results are dropped.
            graph.inputs[0][:batch].copy_(packed, non_blocking=True)
            graph.inputs[1][: len(cells)].copy_(cells)
            graph.replay()
            logits, scores = (
                result[:batch, masks].clone(memory_format=torch.contiguous_format) for result in graph.outputs
            )
        return logits, scores

    def _capture(
        self, sam: Any, key: tuple[int, ...], packed: Tensor, cells: Tensor, positions: Tensor
    ) -> Capture:
        def function(prompts: Tensor, cells: Tensor) -> tuple[Tensor, ...]:
            return network.run(sam, prompts, Image(cells, positions), masks=slice(None), floor=-math.inf)

        with CAPTURING:
            if key not in self._graphs:
                examples = (
                    packed[:1].to(cells.device).expand(key[0], -1, -1),
                    cells[:1].expand(key[2], -1, -1),
                )
                kept = list(self._graphs.items())[1 - _GRAPHS :]
                self._graphs = dict(kept) | {key: Capture(function, *examples)}
            return self._graphs[key]


def _cells(sam: Any, features: Tensor, masks: Tensor | None) -> Tensor:
    """The embedding with the masks' own, or with "no mask": [B or 1, h w, C]."""
    encoder = sam.prompt_encoder
    if masks is None:
        dense = encoder.no_mask_embed.weight[None]
    else:
        masks = masks.to(features.device, torch.float32).reshape(-1, 1, *masks.shape[-2:])
        dense = encoder.mask_downscaling(masks).flatten(2).mT
    rows = features.flatten(2).mT
    return torch.add(rows, dense, out=dense.new_empty((len(dense), *rows.shape[1:])))


_of_other_models: "weakref.WeakKeyDictionary[Any, dict[Any, Any]]" = weakref.WeakKeyDictionary()


def runner_of(sam: Any) -> Runner:
    """The model's runner, which all its predictors and threads share."""
    cache = sam.cache if isinstance(sam, Layer) else _of_other_models.setdefault(sam, {})
    parts = suitability.parts_of(sam)
    runner, fingerprint = cache.get("decoder"), suitability.fingerprint(parts)
    if runner is None or runner.fingerprint != fingerprint:
        runner = cache["decoder"] = Runner(sam, parts, fingerprint)
    return runner
