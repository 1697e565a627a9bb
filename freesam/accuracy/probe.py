"""Running one model for `check`, and measuring its encoder's time and memory."""

import time
from collections.abc import Sequence

import numpy as np
import torch

from freesam.accuracy.report import EncoderCost
from freesam.kernels.backend import REFERENCE
from freesam.layers.linear import precision_of
from freesam.masks.records import Prompt
from freesam.models.family import Model, segmenter_of
from freesam.segmentation.prompted import decode_best


class Probe:
    """Holds one image's embedding. Prompts and masks are in the pixels of `size`."""

    def __init__(self, model: Model) -> None:
        self.segmenter = segmenter_of(model)
        self._seconds, self._started = float("inf"), 0.0
        self._working_bytes: int | None = None

    @property
    def size(self) -> tuple[int, int]:
        return self.embedding.frame.size

    def embed(self, image: np.ndarray, *, own_size: bool) -> None:
        """own_size: keep the image's size. Otherwise `size` is scaled to the model's input."""
        encoder = self.segmenter.encoder
        with encoder.register_forward_pre_hook(self._start), encoder.register_forward_hook(self._stop):
            # A GPU's first runs compile kernels and capture a graph. A CPU run is too slow to repeat.
            for _ in range(1 if self.segmenter.device.type == "cpu" else 4):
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

    def cost(self) -> EncoderCost:
        encoder = self.segmenter.encoder
        return EncoderCost(
            precision=precision_of(encoder),
            seconds=self._seconds,
            weight_bytes=sum(tensor.nbytes for tensor in encoder.state_dict().values()),
            working_bytes=self._working_bytes,
        )

    def _start(self, *hook_arguments: object) -> None:
        if (device := self.segmenter.device).type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)
            self._allocated = torch.cuda.memory_allocated(device)
        self._started = _now(device)

    def _stop(self, *hook_arguments: object) -> None:
        self._seconds = min(self._seconds, _now(device := self.segmenter.device) - self._started)
        if device.type == "cuda":
            peak = torch.cuda.max_memory_allocated(device) - self._allocated
            self._working_bytes = max(self._working_bytes or 0, peak)


def _now(device: torch.device) -> float:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()
