"""A self-test of the Triton kernels on this Triton and this GPU, by running one small layer."""

import contextlib
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch

from freesam.errors import first_line
from freesam.kernels.backend import REFERENCE, Backend
from freesam.kernels.operands import Smoothing, Weight
from freesam.kernels.triton_cache import Notes

_TOLERANCE = 0.01  # five times the difference between two correct kernels


class _Muted:
    """stdout without one thread's output: Triton prints a kernel that ptxas rejects."""

    def __init__(self) -> None:
        self._stream, self._thread = sys.stdout, threading.current_thread()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        return len(text) if threading.current_thread() is self._thread else self._stream.write(text)


def _layer(kernels: Backend, device: torch.device) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    drawn = torch.randn(4, 256, 256, generator=generator, dtype=torch.float32, device="cpu").to(device)
    gain, offset, scales, bias = drawn[0, :4].unbind()
    weight = Weight((20 * drawn[1]).to(torch.int8), scales / 256)
    rows = kernels.quantize(drawn[2].half(), Smoothing(gain, offset))
    return kernels.linear(rows, weight, bias, dtype=torch.float16, residual=drawn[3].half()).cpu().float()


def error_of(kernels: Backend, device: torch.device) -> float:
    """How far the small layer is from the reference's, which runs on the CPU."""
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        wanted = _layer(REFERENCE, torch.device("cpu"))
        return float((_layer(kernels, device) - wanted).norm() / wanted.norm())


def is_due(device: torch.device) -> bool:
    """Whether no kernels have passed yet, which means that none are compiled either."""
    return not Notes(torch.cuda.get_device_capability(device)).has("passed")


def failure(load: Callable[[], Backend], device: torch.device) -> str | None:
    """Why the kernels that `load` imports fail their self-test, or None. A pass is remembered on disk."""
    try:
        kernels, notes = load(), Notes(torch.cuda.get_device_capability(device))
        if notes.has("passed", kernels.name):
            return None
        with contextlib.redirect_stdout(_Muted()):
            error = error_of(kernels, device)
        if not error <= _TOLERANCE:
            return f"they give a wrong result (a relative error of {error:.2g})"
        notes.add("passed", kernels.name)
        notes.add("passed")
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # an import, a compiler, the driver: each fails in its own ways
        return first_line(error)
    return None
