"""The model interface used by jobs, tiles, automatic masks, `check` and the server."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from freesam.kernels.mask_frame import Frame
from freesam.models.decoder.prompts import Prompts


class Embedding(NamedTuple):
    """One image, as the decoder needs it."""

    levels: tuple[Tensor, ...]  # of features, each with a batch axis of 1
    frame: Frame


class Decoded(NamedTuple):
    """M masks for each of B prompts. The logits cover the whole of the model's square input."""

    logits: Tensor  # [B, M, h, w]
    scores: Tensor  # [B, M]: the predicted IoU
    threshold: float = 0.0  # a mask is where the logits exceed this


class Segmenter(Protocol):
    """Results never depend on what else is in the batch, and a later call never overwrites them."""

    encoder: nn.Module  # what `check` times and compares layer by layer

    @property
    def device(self) -> torch.device:
        return next(self.encoder.parameters()).device

    @property
    def dtype(self) -> torch.dtype:
        """What `decode` wants an embedding's levels in."""
        return torch.float32

    def level_shapes(self) -> list[tuple[int, ...]]:
        """Those of an embedding's levels, without the batch axis. Raises if a file cannot hold them."""

    def frame(self, size: tuple[int, int]) -> Frame:
        """The frame that `embed` gives an image of this height and width."""

    def weights_beside_encoder(self) -> dict[str, Tensor]:
        """Any others that an embedding depends on. They are part of the model's identity."""
        return {}

    def embed(self, images: Sequence[np.ndarray]) -> list[Embedding]:
        """Of one or more H x W x 3 uint8 RGB images, which may be overwritten as soon as this returns."""

    def decode(
        self,
        embeddings: Sequence[Embedding],
        prompts: Sequence[Prompts],
        multimask: bool,
        min_score: float = -math.inf,
    ) -> list[Decoded]:
        """Each image's batch of prompts, given on any device and in pixels from `Frame.to_input`.

        multimask: whether to give all of the model's candidates for an ambiguous prompt, or one mask.
        min_score: the caller ignores the logits of a mask whose score is at most this.
        """
