"""Running one model for the check, and keeping account of what its encoder costs."""

import time

import numpy as np
import torch

from freesam.accuracy.report import EncoderCost
from freesam.layers.linear import Linear
from freesam.models import forks
from freesam.models.sam import WEIGHT_DTYPES
from freesam.stock import Sam

_PROMPTS_AT_ONCE = 8  # each takes tens of megabytes in the decoder


class Probe:
    """Embeds images and decodes prompts. Coordinates are pixels of the image given to `embed`."""

    def __init__(self, sam: Sam) -> None:
        self.sam = sam
        self._seconds = float("inf")
        self._working_bytes: int | None = None

    def batch_of(self, image: np.ndarray) -> torch.Tensor:
        """H x W x 3 uint8, its long side already the encoder's, as the encoder's input."""
        pixels = torch.tensor(image, device=self.sam.device).permute(2, 0, 1)[None]
        return self.sam.preprocess(pixels).contiguous()

    def embed(self, image: np.ndarray) -> torch.Tensor:
        """H x W x 3 uint8, its long side already the encoder's, to the 1 x C x 64 x 64 embedding."""
        device = self.sam.device
        self.size = image.shape[:2]
        batch = self.batch_of(image)
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)
            before = torch.cuda.memory_allocated(device)
        # A GPU's first runs compile kernels and capture a graph. A CPU's run is too slow to repeat.
        for _ in range(1 if device.type == "cpu" else 4):
            _wait_for(device)
            start = time.perf_counter()
            self.embedding, self._intermediates = forks.embed(self.sam, batch)
            _wait_for(device)
            self._seconds = min(self._seconds, time.perf_counter() - start)
        if device.type == "cuda":
            peak = torch.cuda.max_memory_allocated(device) - before
            self._working_bytes = max(self._working_bytes or 0, peak)
        return self.embedding

    def from_points(self, points: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """N x 2 XY points to 3N x h x w logits at a quarter of the image's size, and 3N predicted IoUs."""
        results = [
            self._decode((part[:, None], torch.ones_like(part[:, :1])), None)
            for part in points.to(self.sam.device).split(_PROMPTS_AT_ONCE)
        ]
        logits, scores = (torch.cat(parts).flatten(0, 1).cpu() for parts in zip(*results, strict=True))
        height, width = (-(-side // 4) for side in self.size)
        return logits[:, :height, :width], scores

    def best_from_points(self, points: torch.Tensor, size: tuple[int, int]) -> torch.Tensor:
        """N x 2 XY points to N x H x W logits of `size`: for each, the best-scored of SAM's three masks."""
        points = points.to(self.sam.device)[:, None]
        logits, scores = self._decode((points, torch.ones_like(points[..., 0])), None)
        best = logits[range(len(logits)), scores.argmax(1)][:, None]
        return self.sam.postprocess_masks(best, self.size, size)[:, 0].cpu()

    def from_boxes(self, boxes: torch.Tensor, size: tuple[int, int] | None = None) -> torch.Tensor:
        """N x 4 XYXY boxes to N x H x W logits, of `size` or else of the embedded image's."""
        parts = [self._decode(None, part)[0] for part in boxes.to(self.sam.device).split(_PROMPTS_AT_ONCE)]
        return self.sam.postprocess_masks(torch.cat(parts), self.size, size or self.size)[:, 0].cpu()

    def cost(self) -> EncoderCost:
        encoder = self.sam.image_encoder
        held = {layer.weight.dtype for layer in encoder.modules() if isinstance(layer, Linear)}
        held = held or {next(encoder.parameters()).dtype}
        return EncoderCost(
            precision=next(name for name, dtype in WEIGHT_DTYPES.items() if dtype in held),
            seconds=self._seconds,
            weight_bytes=sum(tensor.nbytes for tensor in encoder.state_dict().values()),
            working_bytes=self._working_bytes,
        )

    def _decode(
        self, points: tuple[torch.Tensor, torch.Tensor] | None, boxes: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        prompts = (*(points or (None, None)), boxes, None)
        return forks.run_decoder(self.sam, self.embedding, prompts, boxes is None, self._intermediates)


def _wait_for(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
