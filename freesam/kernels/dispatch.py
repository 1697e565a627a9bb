"""Picks the backend for a device."""

import contextlib
import functools
import importlib
import threading
import warnings
from collections.abc import Iterator
from contextvars import ContextVar
from typing import NamedTuple

import torch

from freesam.errors import FallbackWarning, first_line
from freesam.kernels import compiler_process, trial, triton_cache
from freesam.kernels.aten import Aten
from freesam.kernels.backend import Backend
from freesam.kernels.checks import refuse_tracing
from freesam.kernels.cpu import Cpu
from freesam.kernels.guard import guarded

_SLOW_INT8 = {(10, 3)}  # the B300 has given up most of its int8 tensor cores

_choosing = threading.Lock()
_chosen: dict[torch.device, "Choice"] = {}
_forced: ContextVar[Backend | None] = ContextVar("freesam_backend", default=None)


class Choice(NamedTuple):
    kernels: Backend
    fallback: str | None = None  # which slower kernels these are, and why


class _Spare(Backend):
    """The fallback for the Triton kernels. The reference's attention would store every score at once."""

    grid_attention = staticmethod(Aten.grid_attention)


def capability_of(device: torch.device) -> tuple[int, int]:
    """The GPU's generation, as every choice here sees it. The benchmarks replace this to imitate another."""
    return torch.cuda.get_device_capability(device)


@functools.cache
def unsupported_reason(device: torch.device) -> str | None:
    """Why the Triton kernels cannot run on this accelerator, or None if they can."""
    if device.type != "cuda":
        return f"there are no kernels for {device.type} devices"
    if torch.version.hip:
        return "there are no kernels for ROCm"
    major, minor = capability_of(device)
    if major < 8:
        return f"the GPU is sm_{major}{minor}, and the kernels need sm_80 or later"
    try:
        importlib.import_module("triton")
    except ImportError as error:
        return f"Triton cannot be imported ({first_line(error)})"
    try:
        importlib.import_module("freesam.kernels.cuda.launch").start_driver()
    except Exception as error:  # Triton builds a C module here, which fails in many ways
        needs = "are a C compiler and Python's headers installed?"
        return f"Triton cannot build its launcher; {needs} ({first_line(error)})"
    return None


def _portable() -> Backend:
    from freesam.kernels.cuda import Portable

    return Portable()


def _hopper() -> Backend:
    from freesam.kernels.cuda.hopper import Hopper

    return Hopper()


def _choose(device: torch.device) -> Choice:
    """The fastest kernels that pass their self-test, each with the next fastest as its fallback."""
    if device.type == "cpu":
        return Choice(Cpu())
    if reason := unsupported_reason(device):
        return Choice(Aten(), f"torch's own kernels in place of freesam's: {reason}")
    portable, fallback = guarded(_portable(), _Spare()), None
    triton = f"Triton {importlib.import_module('triton').__version__}"
    if capability_of(device) == (9, 0):
        if (reason := trial.failure(_hopper, device)) is None:
            return Choice(guarded(_hopper(), portable))
        fallback = f"the portable kernels, since the Hopper ones fail with {triton}: {reason}"
    if reason := trial.failure(_portable, device):
        return Choice(Aten(), f"torch's own kernels, since freesam's fail with {triton}: {reason}")
    return Choice(portable, fallback)


def choice(device: torch.device) -> Choice:
    """What `backend` gives, without its warning."""
    with _choosing:
        return _chosen.get(device) or _choose(device)


def backend(device: torch.device) -> Backend:
    """The kernels for tensors on `device`. Warns, once, if they are slower ones."""
    refuse_tracing()  # every layer asks here before it runs a kernel or replays a graph
    if (forced := _forced.get()) is not None:
        return forced
    if device not in _chosen:
        with _choosing:
            if device not in _chosen:
                _chosen[device] = _choose(device)
                if fallback := _chosen[device].fallback:
                    message = f"{device} is slower than it could be. It runs {fallback}"
                    warnings.warn(message, FallbackWarning, stacklevel=2)
    return _chosen[device].kernels


def prepare(device: torch.device) -> None:
    """Start CUDA and Triton on another thread, while this one imports and reads a model."""

    def work() -> None:
        with contextlib.suppress(RuntimeError, OSError):  # the first real use will report it
            if unsupported_reason(device) is None:
                if trial.is_due(device):
                    compiler_process.start()
                triton_cache.hash_triton()
                torch.empty(1, device=device)

    if device.type == "cuda" and not _chosen:
        # Here, since two threads' imports of one package would race. `unsupported_reason` reports a failure.
        with contextlib.suppress(Exception):
            importlib.import_module("freesam.kernels.cuda.launch")
        threading.Thread(target=work, name="freesam-prepare").start()


@contextlib.contextmanager
def using(kernels: Backend) -> Iterator[None]:
    """Run this thread's layers on the given backend, whatever their device."""
    token = _forced.set(kernels)
    try:
        yield
    finally:
        _forced.reset(token)


@functools.cache
def _int8_caveat(device: torch.device) -> str | None:
    if device.type == "cuda" and (capability := capability_of(device)) in _SLOW_INT8:
        return "int8 matmuls are slower than fp16 ones on sm_{}{}: use the precision fp16".format(*capability)
    return None


def activation_dtype(weights: torch.dtype, device: torch.device) -> torch.dtype:
    """What passes between layers whose matrices have the dtype `weights`."""
    if weights != torch.int8:
        return weights
    kernels = backend(device)
    if kernels.uses_triton and (caveat := _int8_caveat(device)):
        warnings.warn(caveat, FallbackWarning, stacklevel=1)
    return kernels.int8_activations


def describe(device: torch.device) -> list[tuple[str, str]]:
    """(topic, which kernel runs on this device and why)."""
    kernels, fallback = choice(device)
    caveat = _int8_caveat(device) if kernels.uses_triton else None
    rows = [("kernels", fallback), *kernels.describe(device), ("precision", caveat)]
    return [(topic, text) for topic, text in rows if text]
