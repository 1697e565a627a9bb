"""SAM 2 behind the model interface."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from freesam import memory
from freesam.kernels import dispatch
from freesam.kernels.backend import REFERENCE
from freesam.kernels.mask_frame import Frame
from freesam.models.decoder.prompts import Prompts
from freesam.models.sam.architecture import pixel_statistics
from freesam.models.sam.decoding import decode_images
from freesam.models.sam2.model import Sam2
from freesam.models.segmenter import Decoded, Embedding, Segmenter


class Sam2Segmenter(Segmenter):
    """An embedding's levels are Meta's `image_embed`, and then its two `high_res_feats`."""

    def __init__(self, model: Sam2) -> None:
        self.model, self.encoder = model, model.image_encoder

    @property
    def device(self) -> torch.device:
        return self.model.device

    def level_shapes(self) -> list[tuple[int, ...]]:
        width, side = self.model.hidden_dim, self.model.image_size
        return [(width // part, side // stride, side // stride) for part, stride in ((1, 16), (8, 4), (4, 8))]

    def frame(self, size: tuple[int, int]) -> Frame:
        side = self.model.image_size
        return Frame(side, (side, side), size, direct=True)

    def weights_beside_encoder(self) -> dict[str, Tensor]:
        return {"no_mem_embed": self.model.no_mem_embed}

    def _statistics(self) -> list[Tensor]:
        return self.model.derived(
            self.device, lambda: [x.to(self.device) for x in pixel_statistics(3).values()]
        )

    def prepare_frame(self, frame: np.ndarray) -> Tensor:
        """The encoder's input for a video's frame, which Meta's code resizes by Pillow's bicubic filter."""
        (mean, std), side = self._statistics(), self.model.image_size
        with memory.IMAGE:
            return dispatch.backend(self.device).encoder_input(
                [frame], [(side, side)], mean, std, side, cubic=True
            )

    def prepare(self, images: Sequence[np.ndarray]) -> Tensor:
        """The encoder's input. Besides uint8, an image may be float32 from 0 to 255."""
        device, side = self.device, self.model.image_size
        mean, std = self._statistics()
        with memory.IMAGE:
            kernels = [dispatch.backend(device) if x.dtype == np.uint8 else REFERENCE for x in images]
            squares = [one.stretch(x, mean, std, side) for one, x in zip(kernels, images, strict=True)]
        return squares[0] if len(squares) == 1 else torch.cat(squares)

    @torch.no_grad()
    def levels(self, squares: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Of all the prepared images together, each [B, C, H, W]."""
        with memory.MODEL:
            fine, middle, coarse = self.encoder(squares)
            return coarse + self.model.no_mem_embed.view(-1, 1, 1), fine, middle

    def embed(self, images: Sequence[np.ndarray]) -> list[Embedding]:
        each = zip(*(level.split(1) for level in self.levels(self.prepare(images))), strict=True)
        return list(map(Embedding, each, (self.frame(image.shape[:2]) for image in images)))

    def decode(
        self,
        embeddings: Sequence[Embedding],
        prompts: Sequence[Prompts],
        multimask: bool,
        min_score: float = -math.inf,
    ) -> list[Decoded]:
        return decode_images(self.model, embeddings, prompts, multimask, min_score)
