"""Finding the best build of the native library for this CPU, and calling it."""

import contextlib
import ctypes
import functools
import math
import os
import platform
import sys
import warnings
import weakref
from collections import deque
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from freesam.errors import FallbackWarning, FreesamError, first_line
from freesam.kernels.cpu.native.variants import INTERFACE, VARIANTS

SETTING = "FREESAM_CPU"


class Library:
    """One build. Its functions take pointers, int64_t and float, in any order, and return an int64_t."""

    def __init__(self, name: str, path: Path) -> None:
        # Torch has loaded its OpenMP by now, so the library gets that one: both use one pool of threads.
        self.name, self._library = name, ctypes.CDLL(str(path))
        if self.call("interface") != INTERFACE:
            raise OSError("it was built from another version of the sources")
        if not self.call("permitted"):
            raise PermissionError("Linux does not let this process use its instructions")

    def call(self, function: str, *arguments: Tensor | int | float | None) -> int:
        """Call `freesam_<function>`, without the GIL. The caller is responsible for dtypes and layouts."""
        target = getattr(self._library, f"freesam_{function}")
        target.restype = ctypes.c_int64
        return target(*map(_to_c, arguments))

    def run(self, function: str, *arguments: Tensor | int | float | None) -> None:
        """`call` a function whose last two arguments are the threads, and a workspace whose size it gives."""
        arguments = *arguments, torch.get_num_threads()
        self.call(function, *arguments, empty(self.call(function, *arguments, None), dtype=torch.uint8))


def _to_c(value: Tensor | int | float | None) -> object:
    if isinstance(value, float):
        return ctypes.c_float(value)
    if isinstance(value, int):
        return ctypes.c_int64(value)
    if value is not None and not value.is_cpu:
        raise ValueError(f"a CPU kernel was given a tensor on {value.device}")
    return ctypes.c_void_p(None if value is None else value.data_ptr())


def require(matches: bool) -> None:
    """The library trusts its sizes, so a mismatch would read or write out of bounds."""
    if not matches:
        raise ValueError("the operands of a CPU kernel do not match in size")


def all_sized(size: int, *vectors: Tensor | None) -> bool:
    return all(vector is None or vector.numel() == size for vector in vectors)


# From 32 MiB on, malloc has the system clear new pages for every array. SAM's qkv is that large,
# so the last such memory to be freed is kept.
_KEPT_SIZES = range(32 << 20, 64 << 20)
_spare: deque[np.ndarray] = deque(maxlen=1)


def _memory(size: int) -> np.ndarray:
    """NumPy asks for huge pages, which saves a large output most of its page faults."""
    with contextlib.suppress(IndexError):
        if size in _KEPT_SIZES and len(spare := _spare.pop()) == size + 64:
            return spare
    return np.empty(size + 64, np.uint8)


def empty(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """`torch.empty`, with fewer page faults."""
    size = math.prod(shape) * dtype.itemsize
    if size < 4 << 20:
        return torch.empty(shape, dtype=dtype, device="cpu")
    memory = _memory(size)
    aligned = memory[-memory.ctypes.data % 64 :][:size]
    if size in _KEPT_SIZES:
        weakref.finalize(aligned, _spare.append, memory).atexit = False
    return torch.from_numpy(aligned).view(dtype).view(shape)


def plain(x: Tensor | None, dtype: torch.dtype = torch.float32) -> Tensor | None:
    """x as a contiguous array of `dtype`, ready to pass as a pointer."""
    return None if x is None else x.detach().to(dtype).contiguous()


@functools.cache
def cpu_flags() -> frozenset[str]:
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as lines:
        return frozenset(next((line for line in lines if line.startswith("flags")), "").split())
    return frozenset()


def runnable() -> list[str]:
    """The builds whose instructions this CPU has, the best first."""
    return [name for name, variant in VARIANTS.items() if cpu_flags().issuperset(variant.needs)]


def path_of(name: str) -> Path:
    return Path(__file__).with_name(f"_{name}.abi3.so")


class Choice(NamedTuple):
    library: Library | None
    reason: str  # why it is not the best build for this CPU; empty if it is


@functools.cache
def choose() -> Choice:
    names, wanted = runnable(), os.environ.get(SETTING)
    if wanted == "torch":
        return Choice(None, f"{SETTING} selects torch's kernels")
    if wanted and wanted not in names:
        raise FreesamError(f"{SETTING} is {wanted!r}, and this CPU can run {', '.join([*names, 'torch'])}")
    if sys.platform != "linux" or platform.machine() != "x86_64":
        return Choice(
            None, f"they are for Linux on x86-64, and this is {sys.platform} on {platform.machine()}"
        )
    reason = f"{SETTING} selects it" if wanted else "" if names else "this CPU has no AVX2"
    for name in [wanted] if wanted else names:
        try:
            if not path_of(name).exists():
                raise OSError("the install found no C++ compiler that could build it")
            return Choice(Library(name, path_of(name)), reason)
        except PermissionError as error:
            reason = f"the {name} build cannot be used ({first_line(error)})"
        except (OSError, AttributeError) as error:
            reason = f"the {name} build cannot be used ({first_line(error)}): install freesam again"
    return Choice(None, reason)


_forced: ContextVar[tuple[Library | None] | None] = ContextVar("freesam_native", default=None)


@functools.cache
def _chosen() -> Library | None:
    library, reason = choose()
    if reason and not os.environ.get(SETTING):
        running = (
            "torch's CPU kernels, not freesam's own" if library is None else f"{library.name} CPU kernels"
        )
        warnings.warn(f"running slower {running}: {reason}", FallbackWarning, stacklevel=2)
    return library


def current() -> Library | None:
    """The library to use, or None for torch's kernels. Warns, once, if that is not the fastest way."""
    forced = _forced.get()
    return _chosen() if forced is None else forced[0]


@contextlib.contextmanager
def using(library: Library | None) -> Iterator[None]:
    """Run this thread's CPU kernels on the given build, or with None on torch."""
    token = _forced.set((library,))
    try:
        yield
    finally:
        _forced.reset(token)
