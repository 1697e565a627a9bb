"""Encoding a frame while the GPU still tracks the one before, whose many small kernels leave it half idle."""

import functools
from collections import deque
from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor

from freesam.models.sam2.model import Sam2
from freesam.models.sam2.video.heads import Features


@functools.cache
def _stream_for(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class Encoding:
    """Starts to encode a frame, on a CUDA stream of its own."""

    def __init__(self, model: Sam2, prepare: Callable[[], Tensor], reads: Tensor | None = None) -> None:
        """prepare: gives the encoder's input. reads: a tensor of the current stream that it needs."""
        self._done: torch.cuda.Event | None = None
        if model.device.type != "cuda":
            self._features = Features.of(*model.image_encoder(prepare()))
            return
        stream = _stream_for(model.device)
        if reads is not None:
            reads.record_stream(stream)
            stream.wait_stream(torch.cuda.current_stream(model.device))
        with torch.cuda.stream(stream):
            self._features = Features.of(*model.image_encoder(prepare()))
            self._done = stream.record_event()

    def features(self) -> Features:
        """For use on the current stream. The host does not wait."""
        if self._done is not None:
            stream = torch.cuda.current_stream(self._features.coarse.device)
            stream.wait_event(self._done)
            for level in self._features:
                level.record_stream(stream)
        return self._features

    def __deepcopy__(self, memo: object) -> Self:
        return self  # it never changes, and an event cannot be copied


class Pace:
    """Keeps a loop that never waits for results from encoding far ahead of tracking, which takes memory."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._steps = device, deque[torch.cuda.Event]()

    def hold_back(self) -> None:
        """Call it after queueing each step. It waits for the last but two."""
        if self._device.type == "cuda":
            self._steps.append(torch.cuda.current_stream(self._device).record_event())
            if len(self._steps) > 2:
                self._steps.popleft().synchronize()
