"""Picks the back end for a device. Each is a module with the functions of `reference`."""

import contextlib
import functools
import importlib
import sys
import threading
import warnings
from collections.abc import Iterator
from contextvars import ContextVar
from types import ModuleType
from typing import NamedTuple

import torch

from freesam.errors import FallbackWarning, first_line
from freesam.kernels import ahead, aten, reference, trial
from freesam.kernels.checks import refuse_tracing
from freesam.kernels.guard import Guarded

_PORTABLE, _HOPPER = "freesam.kernels.cuda", "freesam.kernels.cuda.hopper"
_SLOW_INT8 = {(10, 3)}  # the B300 has given up most of its int8 tensor cores

_choosing = threading.Lock()
_chosen: dict[torch.device, "_Choice"] = {}
_forced: ContextVar[ModuleType | None] = ContextVar("freesam_backend", default=None)


class _Choice(NamedTuple):
    kernels: ModuleType
    fallback: str | None = None  # which slower kernels these are, and why


def capability_of(device: torch.device) -> tuple[int, int]:
    """The GPU's generation, as every choice here sees it. The benchmarks replace this to imitate another."""
    return torch.cuda.get_device_capability(device)


@functools.cache
def obstacle(device: torch.device) -> str | None:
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


def _choose(device: torch.device) -> _Choice:
    """The fastest kernels that pass their trial, with the next fastest behind each."""
    if device.type == "cpu":
        return _Choice(importlib.import_module("freesam.kernels.cpu"))
    if reason := obstacle(device):
        return _Choice(aten, f"torch's own kernels in place of freesam's: {reason}")
    spares = vars(reference) | {"grid_attention": aten.grid_attention}
    portable, fallback = Guarded(importlib.import_module(_PORTABLE), spares), None
    triton = f"Triton {importlib.import_module('triton').__version__}"
    if capability_of(device) == (9, 0):
        if (reason := trial.failure(_HOPPER, device)) is None:
            return _Choice(Guarded(importlib.import_module(_HOPPER), vars(portable)))
        fallback = f"the portable kernels, since the Hopper ones fail with {triton}: {reason}"
    if reason := trial.failure(_PORTABLE, device):
        return _Choice(aten, f"torch's own kernels, since freesam's fail with {triton}: {reason}")
    return _Choice(portable, fallback)


def _choice(device: torch.device) -> _Choice:
    if device not in _chosen:
        with _choosing:
            if device not in _chosen:
                choice = _chosen[device] = _choose(device)
                if choice.fallback:
                    message = f"{device} is slower than it could be. It runs {choice.fallback}"
                    warnings.warn(message, FallbackWarning, stacklevel=3)
    return _chosen[device]


def backend(device: torch.device) -> ModuleType:
    """The kernels for tensors on `device`. Warns, once, if they are slower ones."""
    refuse_tracing()  # every layer asks here before it runs a kernel or replays a graph
    return _forced.get() or _choice(device).kernels


@functools.cache
def _part(kernels: ModuleType, name: str) -> ModuleType:
    plain = importlib.import_module(f"{reference.__name__}.{name}")
    if kernels is aten:
        return plain
    own = importlib.import_module(f"{kernels.__name__.removesuffix('.hopper')}.{name}")
    return Guarded(own, vars(plain)) if isinstance(kernels, Guarded) else own


def part(name: str, device: torch.device) -> ModuleType:
    """The back end's kernels for a step around the encoder: `resize`, `decoder` or `masks`."""
    return _part(backend(device), name)


def prepare(device: torch.device) -> None:
    """Start to import Triton on another thread, which takes as long as reading a model's weights does."""

    def work() -> None:
        if obstacle(device) is None:
            ahead.hash_triton()

    if device.type == "cuda" and "triton" not in sys.modules:
        threading.Thread(target=work, name="freesam-prepare").start()


@contextlib.contextmanager
def using(module: ModuleType) -> Iterator[None]:
    """Run this thread's layers on the given back end, whatever their device."""
    token = _forced.set(module)
    try:
        yield
    finally:
        _forced.reset(token)


def uses_triton(device: torch.device) -> bool:
    return backend(device).__name__.startswith(_PORTABLE)


@functools.cache
def _int8_caveat(device: torch.device) -> str | None:
    if device.type == "cuda" and (capability := capability_of(device)) in _SLOW_INT8:
        return "int8 matmuls are slower than fp16 ones on sm_{}{}: use the precision fp16".format(*capability)
    return None


def activation_dtype(weights: torch.dtype, device: torch.device) -> torch.dtype:
    """What passes between layers whose matrices have the dtype `weights`."""
    if weights != torch.int8:
        return weights
    if not uses_triton(device):
        return torch.float16 if backend(device) is aten else torch.float32
    if caveat := _int8_caveat(device):
        warnings.warn(caveat, FallbackWarning, stacklevel=1)
    return torch.float16


def describe(device: torch.device) -> list[tuple[str, str]]:
    """(topic, which kernel runs on this device and why)."""
    with _choosing:
        kernels, fallback = _chosen.get(device) or _choose(device)  # no warning: the rows say it
    if device.type == "cpu":
        return kernels.describe()
    rows = [("kernels", fallback)] if fallback else []
    if kernels is aten:
        return [*rows, ("precision", "int8 weights are widened to fp16 for each matmul")]
    caveat = _int8_caveat(device)
    return [*rows, *kernels.describe(device), *([("precision", caveat)] if caveat else [])]
