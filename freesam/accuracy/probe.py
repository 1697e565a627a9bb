"""Running one model for `check`."""

from collections.abc import Sequence

import numpy as np
import torch

from freesam.accuracy.meter import Meter
from freesam.kernels.backend import REFERENCE
from freesam.masks.records import Prompt
from freesam.models.family import Model, segmenter_of
from freesam.segmentation.prompted import decode_best


class Probe:
    """Holds one image's embedding. Prompts and masks are in the pixels of `size`."""

    def __init__(self, model: Model) -> None:
        self.segmenter = segmenter_of(model)
        self.meter = Meter(self.segmenter.encoder, self.segmenter.device)

    @property
    def size(self) -> tuple[int, int]:
        return self.embedding.frame.size

    def embed(self, image: np.ndarray, *, own_size: bool) -> None:
        """own_size: keep the image's size. Otherwise `size` is scaled to the model's input."""
        encoder = self.segmenter.encoder
        with (
            encoder.register_forward_pre_hook(self.meter.start),
            encoder.register_forward_hook(self.meter.stop),
        ):
            for _ in range(self.meter.runs):
                (self.embedding,) = self.segmenter.embed([image])
        if not own_size:
            frame = self.embedding.frame
            height, width = (max(1, int(side * frame.side / max(frame.size) + 0.5)) for side in frame.size)
            self.embedding = self.embedding._replace(frame=frame._replace(size=(height, width)))

    def logits(self, prompts: Sequence[Prompt]) -> np.ndarray:
        """N x H x W, positive on each prompt's mask, and NaN where the model's output is not finite."""
        logits, _, threshold = decode_best(self.segmenter, self.embedding, prompts)
        enlarged = REFERENCE.enlarge(logits[:, 0], self.embedding.frame, None).cpu()
        return (enlarged - threshold).where(enlarged.isfinite(), torch.nan).numpy()
