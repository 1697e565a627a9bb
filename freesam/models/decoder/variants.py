"""Where SAM 2's decoder differs from SAM 1's."""

from typing import Any, NamedTuple

import torch
from torch import Tensor


def is_sam2(decoder: Any) -> bool:
    """Its decoder has a presence token, and takes a box's corners as points labelled 2 and 3."""
    return hasattr(decoder, "obj_score_token")


def own_tokens(decoder: Any) -> int:
    """How many tokens the decoder puts before a prompt's."""
    return 1 + decoder.num_mask_tokens + is_sam2(decoder)


class StabilityFallback(NamedTuple):
    """The single mask gives way to the best candidate if moving its threshold changes its area too much."""

    delta: float  # how far the threshold moves, each way
    least: float  # the smaller area as a fraction of the larger

    def choose(self, logits: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
        """One of each prompt's masks [B, M, h, w] and scores [B, M]. The host does not wait for a GPU."""
        inner, outer = ((logits[:, :1] > level).sum((2, 3)).float() for level in (self.delta, -self.delta))
        is_stable = torch.where(outer > 0, inner / outer, 1.0) >= self.least
        chosen = (1 + scores[:, 1:].argmax(1, keepdim=True)) * ~is_stable
        return logits.take_along_dim(chosen[..., None, None], 1), scores.take_along_dim(chosen, 1)


class Wanted(NamedTuple):
    """Which of the decoder's masks to give."""

    masks: slice
    fallback: StabilityFallback | None = None  # only for the single mask

    @classmethod
    def of(cls, decoder: Any, multimask: bool) -> "Wanted":
        if multimask:
            return cls(slice(1, None))
        if decoder.training or not getattr(decoder, "dynamic_multimask_via_stability", False):
            return cls(slice(0, 1))
        limits = decoder.dynamic_multimask_stability_delta, decoder.dynamic_multimask_stability_thresh
        return cls(slice(0, 1), StabilityFallback(*limits))
