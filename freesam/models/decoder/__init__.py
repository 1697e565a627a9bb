"""From an embedding and prompts to low-resolution logits."""

import torch
from torch import Tensor

from freesam.stock import Sam


@torch.no_grad()
def decode_points(
    sam: Sam, features: Tensor, points: Tensor, min_score: float | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Three masks for each of the points [B, 2], in the resized image's pixels, less those that score at most
    `min_score`: logits [K, h, w], scores [K], and ascending places [K] among the 3 B."""
    sparse, dense = sam.prompt_encoder((points[:, None], torch.ones_like(points[:, :1])), None, None)
    logits, scores = sam.mask_decoder(features, sam.prompt_encoder.get_dense_pe(), sparse, dense, True)
    scores = scores.flatten()
    kept = (torch.ones_like(scores) if min_score is None else scores > min_score).nonzero()[:, 0]
    return logits.flatten(0, 1)[kept], scores[kept], kept
