"""Measuring an encoder's time and memory."""

import time

import torch
from torch import nn

from freesam.accuracy.report import EncoderCost
from freesam.layers.linear import precision_of


class Meter:
    """`start` and `stop` go around each run, and may be hooks."""

    def __init__(self, encoder: nn.Module, device: torch.device) -> None:
        self._encoder, self._device = encoder, device
        # A GPU's first runs compile kernels and capture a graph. A CPU run is too slow to repeat.
        self.runs = 1 if device.type == "cpu" else 4
        self._seconds, self._started = float("inf"), 0.0
        self._working_bytes: int | None = None

    def start(self, *hook_arguments: object) -> None:
        if self._device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self._device)
            self._allocated = torch.cuda.memory_allocated(self._device)
        self._started = self._now()

    def stop(self, *hook_arguments: object) -> None:
        self._seconds = min(self._seconds, self._now() - self._started)
        if self._device.type == "cuda":
            peak = torch.cuda.max_memory_allocated(self._device) - self._allocated
            self._working_bytes = max(self._working_bytes or 0, peak)

    def cost(self) -> EncoderCost:
        return EncoderCost(
            precision=precision_of(self._encoder),
            seconds=self._seconds,
            weight_bytes=sum(tensor.nbytes for tensor in self._encoder.state_dict().values()),
            working_bytes=self._working_bytes,
        )

    def _now(self) -> float:
        if self._device.type != "cpu":
            torch.accelerator.synchronize(self._device)
        return time.perf_counter()
