"""Decoding on our kernels, with the model's own modules as a fallback that warns."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from segment_anything.modeling import Sam
from torch import Tensor

from freesam import memory
from freesam.errors import FallbackWarning, FreesamError
from freesam.kernels import dispatch
from freesam.layers.watch import checking_once
from freesam.models.decoder.prompts import Prompts
from freesam.models.decoder.runner import (
    MOST_TOKENS,
    Request,
    Use,
    can_share,
    copies,
    last_runner,
    length_of,
    runner_of,
)
from freesam.models.decoder.variants import Wanted, is_sam2, own_tokens
from freesam.models.sam import forks
from freesam.models.segmenter import Decoded, Embedding
from freesam.torch_state import without_autocast

_STOCK_BATCH = 64  # prompts at a time in segment-anything's own decoder, which needs four times the memory


def has_candidates(sam: Sam) -> bool:
    """Whether the decoder has masks for `multimask_output=True`. The released ones have three."""
    return sam.mask_decoder.num_mask_tokens > 1


@torch.no_grad()
def decode(
    sam: Sam,
    features: Tensor,
    prompts: Prompts,
    multimask_output: bool,
    *,
    skips: Sequence[Tensor] = (),
    min_score: float = -math.inf,
    use: Use[Any] | None = None,
    **hq: Any,
) -> Any:
    """Logits [B, M, 4 h, 4 w] and scores [B, M] for an embedding [1, C, h, w]. The prompts may be on the CPU.

    skips: SAM 2's finer levels, [1, C / 8, 4 h, 4 w] and [1, C / 4, 2 h, 2 w].
    min_score: the logits of a prompt whose scores are all at most this are undefined.
    use: gives the result in their place, and saves copying a graph's outputs. It is called a second time if
        the model turns out to have changed.
    hq: further arguments, for SAM-HQ's decoder.
    """
    encoder, decoder, device = sam.prompt_encoder, sam.mask_decoder, sam.device
    on_graph_output, on_output = use or copies, use or (lambda *results: results)
    features, rows, prompts = _request(sam, features, skips, prompts)
    wanted = Wanted.of(decoder, multimask_output)
    if multimask_output and not has_candidates(sam):
        raise FreesamError("this decoder's num_multimask_outputs is 0: it needs multimask_output=False")
    if prompts.size() == 0:
        count = 1 if forks.is_hq(sam) else len(range(decoder.num_mask_tokens)[wanted.masks])
        scores = torch.empty((0, count), device=device)
        return on_output(scores.new_empty((*scores.shape, *encoder.mask_input_size)), scores)
    with memory.PROMPTS:
        # Launch first and check afterwards: scanning the modules then costs no GPU time.
        last = last_runner(sam)
        with without_autocast(device):
            replayed = (
                None if last is None else last.replay(sam, features, rows, prompts, wanted, on_graph_output)
            )
        runner = runner_of(sam)
        if replayed is not None and runner is last:
            return replayed
        reason = runner.unsupported_reason
        if len(features) != 1:
            reason = "the embedding is of several images"
        elif not reason and length_of(sam, prompts) > MOST_TOKENS and dispatch.backend(device).uses_triton:
            reason = f"a prompt has more than {MOST_TOKENS - own_tokens(decoder) - 1} points"
        if reason is None:
            with without_autocast(device):
                return on_output(*runner.decode(sam, features, rows, prompts, wanted, min_score))
        warnings.warn(f"running segment-anything's slower decoder: {reason}", FallbackWarning, stacklevel=2)
        if not rows:
            return on_output(*forks.run_decoder(sam, features, prompts, multimask_output, hq))
        with without_autocast(device):
            skips = [level.permute(0, 3, 1, 2) for level in rows]
            return on_output(*sam.run_decoder(features, skips, prompts, multimask_output))


@torch.no_grad()
@checking_once()
def decode_images(
    sam: Sam, embeddings: Sequence[Embedding], prompts: Sequence[Prompts], multimask: bool, min_score: float
) -> list[Decoded]:
    """As `Segmenter.decode`. Further levels are SAM 2's `skips`, or SAM-HQ's inner features."""
    pairs = [(levels[0], levels[1:], batch) for (levels, _), batch in zip(embeddings, prompts, strict=True)]
    if len(pairs) > 1 and dispatch.backend(sam.device).uses_triton:
        runner, requests = runner_of(sam), [_request(sam, *pair) for pair in pairs]
        if not runner.unsupported_reason and all(can_share(sam, request) for request in requests):
            with memory.PROMPTS, without_autocast(sam.device):
                shared = runner.decode_together(
                    sam, requests, Wanted.of(sam.mask_decoder, multimask), min_score
                )
            return [Decoded(*result, sam.mask_threshold) for result in shared]
    name = "skips" if is_sam2(sam.mask_decoder) else "interm_embeddings"
    return [
        _in_parts(sam, features, batch, multimask, min_score=min_score, **{name: [*further]})
        for features, further, batch in pairs
    ]


def _in_parts(sam: Sam, features: Tensor, prompts: Prompts, multimask: bool, **options: Any) -> Decoded:
    """As `decode`, but the model's own modules never get many prompts at once."""
    is_split = prompts.size() > _STOCK_BATCH and runner_of(sam).unsupported_reason
    parts = prompts.split(_STOCK_BATCH) if is_split else [prompts]
    results = [decode(sam, features, part, multimask, **options) for part in parts]
    logits, scores = results[0] if len(results) == 1 else map(torch.cat, zip(*results, strict=True))
    return Decoded(logits, scores, sam.mask_threshold)


def _request(sam: Sam, features: Tensor, skips: Sequence[Tensor], prompts: Prompts) -> Request:
    """A caller's arguments, checked, and as the kernels take them."""
    encoder = sam.prompt_encoder
    shape = (encoder.embed_dim, *encoder.image_embedding_size)
    if isinstance(features, Tensor) and features.shape == shape:
        features = features[None]
    if not isinstance(features, Tensor) or features.shape[1:] != shape:
        given = tuple(features.shape) if isinstance(features, Tensor) else type(features).__name__
        raise FreesamError(f"the embedding must be a tensor of shape {(1, *shape)}, not {given}")
    prompts, features = prompts.checked(encoder.mask_input_size), features.to(sam.device)
    if not is_sam2(sam.mask_decoder):
        return Request(features, (), prompts)
    features = features.float()
    return Request(features, _rows_of(skips, features), prompts.with_boxes_as_points())


def _rows_of(skips: Sequence[Tensor], features: Tensor) -> tuple[Tensor, ...]:
    """As the kernels take them. The encoder's own are not copied."""
    batch, width, *grid = features.shape
    shapes = [(batch, width // (2 * n), n * grid[0], n * grid[1]) for n in (4, 2)]
    if (given := [tuple(getattr(level, "shape", ())) for level in skips]) != shapes:
        raise FreesamError(f"the embedding's finer levels must have the shapes {shapes}, not {given}")
    return tuple(torch.as_tensor(level).to(features).permute(0, 2, 3, 1).contiguous() for level in skips)
