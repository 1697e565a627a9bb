"""Decoding by our kernels, or with a warning by segment-anything's own code."""

import contextlib
import math
import warnings
from typing import Any

import torch
from segment_anything.modeling import Sam
from torch import Tensor

from freesam import memory
from freesam.errors import FallbackWarning, FreesamError
from freesam.kernels import dispatch
from freesam.models.decoder.prompts import Prompts, moved
from freesam.models.decoder.runner import MOST_TOKENS, T, Use, copies, last_runner, length_of, runner_of
from freesam.models.sam import forks


def has_candidates(sam: Sam) -> bool:
    """Whether the decoder has masks for `multimask_output=True`. The released ones have three."""
    return sam.mask_decoder.num_mask_tokens > 1


def decode(
    sam: Sam, features: Tensor, prompts: Prompts, multimask_output: bool, min_score: float = -math.inf
) -> tuple[Tensor, Tensor]:
    """Logits [B, M, 4 h, 4 w] and scores [B, M] for an embedding [1, C, h, w]. The prompts may be on the CPU.

    The logits of a prompt whose scores are all at most `min_score` are undefined.
    """
    with memory.PROMPTS:
        return _decode(sam, features, prompts, multimask_output, min_score, copies, lambda *own: own)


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
    min_score: float,
    on_graph_output: Use[T],
    on_output: Use[T],
) -> T:
    """`on_graph_output` gets a graph's outputs, and `on_output` any others."""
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
        return on_output(*_no_results(sam, len(range(outputs)[masks])))
    # Launch first and ask afterwards: looking the modules over then costs no GPU time.
    last = last_runner(sam)
    with _without_autocast(device):
        replayed = None if last is None else last.replay(sam, features, prompts, masks, on_graph_output)
    runner = runner_of(sam)
    if replayed is not None and runner is last:
        return replayed
    reason = runner.unsupported_reason
    if len(features) != 1:
        reason = "the embedding is of several images"
    elif length_of(sam, prompts) > MOST_TOKENS and dispatch.backend(device).uses_triton:
        reason = f"a prompt has more than {MOST_TOKENS - outputs - 2} points"
    if reason is not None:
        warnings.warn(f"running segment-anything's slower decoder: {reason}", FallbackWarning, stacklevel=2)
        return on_output(*_decode_by_stock(sam, features, prompts, multimask_output))
    with _without_autocast(device):
        return on_output(*runner.decode(sam, features, prompts, masks, min_score))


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
