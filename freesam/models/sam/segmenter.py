"""SAM 1 behind the model interface."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from segment_anything.modeling import Sam

from freesam import memory
from freesam.models.decoder.prompts import Prompts
from freesam.models.decoder.runner import runner_of
from freesam.models.sam import forks
from freesam.models.sam.decoding import decode, has_candidates
from freesam.models.sam.geometry import prepare_image
from freesam.models.segmenter import Decoded, Embedding, Segmenter

_STOCK_BATCH = 64  # prompts at a time in segment-anything's own decoder, which needs four times the memory


class SamSegmenter(Segmenter):
    """An embedding has one level. SAM-HQ's also has the encoder's intermediate features."""

    def __init__(self, sam: Sam) -> None:
        self.sam, self.encoder = sam, sam.image_encoder

    @property
    def device(self) -> torch.device:
        return self.sam.device  # the encoder may wrap another runtime, and have no parameters

    @torch.no_grad()
    def embed(self, images: Sequence[np.ndarray]) -> list[Embedding]:
        inputs, frames = zip(*(prepare_image(self.sam, pixels) for pixels in images), strict=True)
        with memory.MODEL:
            features, inner = forks.embed(self.sam, torch.cat(inputs) if len(inputs) > 1 else inputs[0])
        levels = (features, *inner) if forks.is_hq(self.sam) else (features,)
        if len(frames) == 1:
            return [Embedding(levels, frames[0])]
        return list(map(Embedding, zip(*(level.split(1) for level in levels), strict=True), frames))

    def decode(
        self,
        embeddings: Sequence[Embedding],
        prompts: Sequence[Prompts],
        multimask: bool,
        min_score: float = -math.inf,
    ) -> list[Decoded]:
        multimask = multimask and has_candidates(self.sam)
        return [self._decode(*pair, multimask, min_score) for pair in zip(embeddings, prompts, strict=True)]

    def _decode(self, embedding: Embedding, prompts: Prompts, multimask: bool, min_score: float) -> Decoded:
        sam, (features, *inner) = self.sam, embedding.levels
        is_split = prompts.size() > _STOCK_BATCH and runner_of(sam).unsupported_reason
        results = [
            decode(sam, features, part, multimask, min_score=min_score, interm_embeddings=inner)
            for part in (prompts.split(_STOCK_BATCH) if is_split else [prompts])
        ]
        logits, scores = results[0] if len(results) == 1 else map(torch.cat, zip(*results, strict=True))
        return Decoded(logits, scores, sam.mask_threshold)
