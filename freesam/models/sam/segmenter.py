"""SAM 1 behind the model interface."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from segment_anything.modeling import Sam

from freesam import memory
from freesam.errors import FreesamError
from freesam.kernels.mask_frame import Frame
from freesam.models.decoder.prompts import Prompts
from freesam.models.sam import forks
from freesam.models.sam.decoding import decode_images, has_candidates
from freesam.models.sam.geometry import frame_of, prepare_images
from freesam.models.segmenter import Decoded, Embedding, Segmenter


class SamSegmenter(Segmenter):
    """An embedding has one level. SAM-HQ's also has the encoder's intermediate features."""

    def __init__(self, sam: Sam) -> None:
        self.sam, self.encoder = sam, sam.image_encoder

    @property
    def device(self) -> torch.device:
        return self.sam.device  # the encoder may wrap another runtime, and have no parameters

    @property
    def dtype(self) -> torch.dtype:
        return self.sam.prompt_encoder.no_mask_embed.weight.dtype

    def level_shapes(self) -> list[tuple[int, ...]]:
        width, grid = self.sam.prompt_encoder.embed_dim, self.sam.prompt_encoder.image_embedding_size
        if forks.is_hq(self.sam):
            raise FreesamError("SAM-HQ also needs intermediate features, which an embedding file cannot hold")
        return [(width, *grid)]

    def frame(self, size: tuple[int, int]) -> Frame:
        return frame_of(self.sam, size)

    @torch.no_grad()
    def embed(self, images: Sequence[np.ndarray]) -> list[Embedding]:
        inputs, frames = prepare_images(self.sam, images)
        with memory.MODEL:
            features, inner = forks.embed(self.sam, inputs)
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
        return decode_images(self.sam, embeddings, prompts, multimask and has_candidates(self.sam), min_score)
