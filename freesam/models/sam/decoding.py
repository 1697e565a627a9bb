"""Decoding on our kernels, with segment-anything's own code as a fallback that warns."""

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
from freesam.models.decoder.prompts import Prompts
from freesam.models.decoder.runner import MOST_TOKENS, Use, copies, last_runner, length_of, runner_of
from freesam.models.sam import forks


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
    min_score: float = -math.inf,
    use: Use[Any] | None = None,
    **hq: Any,
) -> Any:
    """Logits [B, M, 4 h, 4 w] and scores [B, M] for an embedding [1, C, h, w]. The prompts may be on the CPU.

    min_score: the logits of a prompt whose scores are all at most this are undefined.
    use: gives the result in their place, and saves copying a graph's outputs. It is called a second time if
        the model turns out to have changed.
    hq: further arguments, for SAM-HQ's decoder.
    """
    encoder, device = sam.prompt_encoder, sam.device
    on_graph_output, on_output = use or copies, use or (lambda *results: results)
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
        raise FreesamError("this decoder's num_multimask_outputs is 0: it needs multimask_output=False")
    if prompts.size() == 0:
        scores = torch.empty((0, 1 if forks.is_hq(sam) else len(range(outputs)[masks])), device=device)
        return on_output(scores.new_empty((*scores.shape, *encoder.mask_input_size)), scores)
    with memory.PROMPTS:
        # Launch first and check afterwards: scanning the modules then costs no GPU time.
        last = last_runner(sam)
        with _without_autocast(device):
            replayed = None if last is None else last.replay(sam, features, prompts, masks, on_graph_output)
        runner = runner_of(sam)
        if replayed is not None and runner is last:
            return replayed
        reason = runner.unsupported_reason
        if len(features) != 1:
            reason = "the embedding is of several images"
        elif not reason and length_of(sam, prompts) > MOST_TOKENS and dispatch.backend(device).uses_triton:
            reason = f"a prompt has more than {MOST_TOKENS - outputs - 2} points"
        if reason is None:
            with _without_autocast(device):
                return on_output(*runner.decode(sam, features, prompts, masks, min_score))
        warnings.warn(f"running segment-anything's slower decoder: {reason}", FallbackWarning, stacklevel=2)
        return on_output(*forks.run_decoder(sam, features, prompts, multimask_output, hq))


def _without_autocast(device: torch.device) -> contextlib.AbstractContextManager[object]:
    active = torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if active else contextlib.nullcontext()
