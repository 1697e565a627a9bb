"""Picks the back end for a device. Each is a module with the functions of `reference`."""

import contextlib
import functools
import importlib
import os
import shutil
import sys
import threading
import warnings
from collections.abc import Iterator
from contextvars import ContextVar
from types import ModuleType

import torch

from freesam.errors import FallbackWarning, first_line
from freesam.kernels import ahead, reference

# Gluon is experimental and changes between releases. These compile the Hopper kernels.
_GLUON_VERSIONS = ("3.6.", "3.7.", "3.8.")

_forced: ContextVar[ModuleType | None] = ContextVar("freesam_backend", default=None)


@functools.cache
def obstacle(device: torch.device) -> str | None:
    """Why the Triton kernels cannot run on this accelerator, or None if they can."""
    if device.type != "cuda":
        return f"there are no kernels for {device.type} devices"
    if torch.version.hip:
        return "there are no kernels for ROCm"
    major, minor = torch.cuda.get_device_capability(device)
    if major < 8:
        return f"the GPU is sm_{major}{minor}, and the kernels need sm_80 or later"
    try:
        importlib.import_module("triton")
    except ImportError as error:
        return f"Triton cannot be imported ({first_line(error)})"
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "Triton needs a C compiler (gcc or clang), and none is on PATH"
    try:
        importlib.import_module("freesam.kernels.cuda.launch").start_driver()
    except Exception as error:  # Triton builds a C module here, which fails in many ways
        return f"Triton cannot build its launcher; are Python's headers installed? ({first_line(error)})"
    return None


@functools.cache
def _choose(device: torch.device) -> ModuleType:
    if device.type == "cpu":
        return importlib.import_module("freesam.kernels.cpu")
    if reason := obstacle(device):
        warnings.warn(
            f"running slower plain torch kernels on {device}: {reason}", FallbackWarning, stacklevel=2
        )
        return reference
    if torch.cuda.get_device_capability(device) == (9, 0):
        version = importlib.import_module("triton").__version__
        if version.startswith(_GLUON_VERSIONS):
            return importlib.import_module("freesam.kernels.cuda.hopper")
        message = f"running the slower portable kernels: the Hopper ones are not built for Triton {version}"
        warnings.warn(message, FallbackWarning, stacklevel=2)
    return importlib.import_module("freesam.kernels.cuda")


def backend(device: torch.device) -> ModuleType:
    """The kernels for tensors on `device`. Warns, once, if they are the slow ones."""
    return _forced.get() or _choose(device)


def part(name: str, device: torch.device) -> ModuleType:
    """The back end's kernels for a step around the encoder: `resize`, `decoder` or `masks`."""
    return importlib.import_module(f"{backend(device).__name__.removesuffix('.hopper')}.{name}")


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
    return backend(device).__name__.startswith("freesam.kernels.cuda")


def activation_dtype(weights: torch.dtype, device: torch.device) -> torch.dtype:
    """What passes between layers whose matrices have the dtype `weights`."""
    if weights != torch.int8:
        return weights
    return torch.float16 if uses_triton(device) else torch.float32


def describe(device: torch.device) -> list[tuple[str, str]]:
    """(topic, which kernel runs on this device and why)."""
    if device.type != "cpu" and (reason := obstacle(device)):
        return [("kernels", f"plain torch in fp32, which is slower: {reason}")]
    if device.type == "cpu":
        return backend(device).describe()
    return backend(device).describe(device)
