"""Decoding by our kernels, or with a warning by segment-anything's own code."""

import contextlib
import math
import warnings
from typing import Any

import torch
from torch import Tensor

from freesam import memory
from freesam.errors import FallbackWarning, FreesamError
from freesam.kernels import dispatch
from freesam.models import forks
from freesam.models.decoder.prompts import Prompts, moved
from freesam.models.decoder.runner import MOST_TOKENS, T, Use, copies, last_runner, length_of, runner_of
from freesam.stock import Sam

_STOCK_BATCH = 64


def has_candidates(sam: Sam) -> bool:
    """Whether the decoder has masks for `multimask_output=True`. The released ones have three."""
    return sam.mask_decoder.num_mask_tokens > 1


def decode(
    sam: Sam, features: Tensor, prompts: Prompts, multimask_output: bool, floor: float = -math.inf
) -> tuple[Tensor, Tensor]:
    """Logits [B, M, 4 h, 4 w] and scores [B, M] for an embedding [1, C, h, w]. The prompts may be on the CPU.

    The logits of a prompt whose scores are all at most `floor` are undefined.
    """
    with memory.PROMPTS:
        return _decode(sam, features, prompts, multimask_output, floor, copies, lambda *own: own)


def decode_for(use: Use[T], sam: Sam, features: Tensor, prompts: Prompts, multimask_output: bool) -> T:
    """`use(*decode(...))`, sooner. It is called a second time if the model turns out to have changed."""
    with memory.PROMPTS:
        return _decode(sam, features, prompts, multimask_output, -math.inf, use, use)


@torch.no_grad()
def _decode(
    sam: Sam,
    features: Tensor,
    prompts: Prompts,
    multimask_output: bool,
    floor: float,
    lent: Use[T],
    own: Use[T],
) -> T:
    """`lent` gets a graph's outputs, and `own` any others."""
    encoder, device = sam.prompt_encoder, sam.device
    shape = (encoder.embed_dim, *encoder.image_embedding_size)
    if isinstance(features, Tensor) and features.shape == shape:
        features = features[None]
    if not isinstance(features, Tensor) or features.shape[1:] != shape:
        given = tuple(features.shape) if isinstance(features, Tensor) else type(features).__name__
        raise FreesamError(f"the embedding must be a tensor of shape {(1, *shape)}, not {given}")
    prompts = prompts.checked(encoder.mask_input_size)
    features, masks = features.to(device), slice(1, None) if multimask_output else slice(0, 1)
    outputs = sam.mask_decoder.num_mask_tokens
    if multimask_output and not has_candidates(sam):
        raise FreesamError(
            "this decoder's num_multimask_outputs is 0: it needs prompts, and multimask_output=False"
        )
    if prompts.size() == 0:
        return own(*_no_results(sam, len(range(outputs)[masks])))
    # Launch first and ask afterwards: looking the modules over then costs no GPU time.
    last = last_runner(sam)
    with _without_autocast(device):
        replayed = None if last is None else last.replay(sam, features, prompts, masks, lent)
    runner = runner_of(sam)
    if replayed is not None and runner is last:
        return replayed
    obstacle = runner.obstacle
    if len(features) != 1:
        obstacle = "the embedding is of several images"
    elif length_of(sam, prompts) > MOST_TOKENS and dispatch.uses_triton(device):
        obstacle = f"a prompt has more than {MOST_TOKENS - outputs - 2} points"
    if obstacle is not None:
        warnings.warn(f"running segment-anything's slower decoder: {obstacle}", FallbackWarning, stacklevel=2)
        return own(*_decode_by_stock(sam, features, prompts, multimask_output))
    with _without_autocast(device):
        return own(*runner.decode(sam, features, prompts, masks, floor))


def _no_results(sam: Sam, masks: int) -> tuple[Tensor, Tensor]:
    scores = torch.empty((0, masks), device=sam.device)
    return scores.new_empty((0, masks, *sam.prompt_encoder.mask_input_size)), scores


def _without_autocast(device: torch.device) -> contextlib.AbstractContextManager[object]:
    active = torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if active else contextlib.nullcontext()


def _decode_by_stock(
    sam: Sam, features: Tensor, prompts: Prompts, multimask_output: bool, *hq: Any
) -> tuple[Tensor, Tensor]:
    move = Tensor.to if features.dtype == torch.float64 else moved
    parts = tuple(None if part is None else move(part, features.device) for part in prompts)
    return forks.run_decoder(sam, features, parts, multimask_output, *hq)


@torch.no_grad()
def decode_hq(
    sam: Sam, features: Tensor, prompts: Prompts, multimask_output: bool, intermediates: Any, token_only: bool
) -> tuple[Tensor, Tensor]:
    """`decode` for SAM-HQ, whose decoder also reads the encoder's intermediate features."""
    warnings.warn("running SAM-HQ's own decoder, which is slower", FallbackWarning, stacklevel=2)
    prompts = prompts.checked(sam.prompt_encoder.mask_input_size)
    if prompts.size() == 0:
        return _no_results(sam, 1)  # it picks the best candidate itself
    with memory.PROMPTS:
        return _decode_by_stock(sam, features, prompts, multimask_output, intermediates, token_only)


def decode_points(
    sam: Sam, features: Tensor, points: Tensor, min_score: float | None
) -> tuple[Tensor, Tensor, Tensor]:
    """The candidate masks of the points [B, 2], in the resized image's pixels, less those that score at most
    `min_score`: logits [K, h, w], scores [K], and the index of each one's point [K], which never falls."""
    parts = points.split(_STOCK_BATCH) if runner_of(sam).obstacle else [points]
    floor = -math.inf if min_score is None else min_score
    results = [
        decode(sam, features, Prompts(part[:, None], torch.ones_like(part[:, :1])), True, floor)
        for part in parts
    ]
    logits, scores = results[0] if len(results) == 1 else map(torch.cat, zip(*results, strict=True))
    per_point, scores = scores.shape[1], scores.flatten()
    kept = (torch.ones_like(scores) if min_score is None else scores > min_score).nonzero()[:, 0]
    return logits.flatten(0, 1)[kept], scores[kept], kept // per_point
