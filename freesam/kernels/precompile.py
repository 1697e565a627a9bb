"""Compiling a function's Triton kernels in parallel. Otherwise each compiles at its first launch."""

import contextlib
import importlib
import os
import threading
from collections.abc import Callable, Hashable
from concurrent import futures
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch

from freesam.errors import first_line, one_line

_hashing = threading.Lock()
_noted: ContextVar[dict[Hashable, Callable[[], Any]] | None] = ContextVar("freesam_noted", default=None)


class CompileError(RuntimeError):
    """This Triton cannot build a kernel for this GPU."""

    @property
    def too_large(self) -> bool:
        """Whether it was built, and needs more shared memory or threads than the GPU has."""
        return type(self.__cause__).__name__ == "OutOfResources"


def _build(kernel: Any, grid: tuple[int, ...], arguments: tuple[Any, ...], constants: dict[str, Any]) -> None:
    """Everything that a first launch does, short of launching."""
    try:
        compiled = kernel.run(*arguments, grid=grid, warmup=True, **constants)
        if compiled is not None:  # the interpreter compiles nothing
            _ = compiled.run  # builds the launcher, and loads the kernel
    except Exception as error:  # from Triton's front end, MLIR, ptxas, the C compiler or the driver
        cause = getattr(error, "error_message", None) or first_line(error)  # without the quoted source
        raise CompileError(f"{kernel.__name__} does not compile: {one_line(cause)[:200]}") from error


def _fill_caches(
    kernel: Any, grid: tuple[int, ...], arguments: tuple[Any, ...], constants: dict[str, Any]
) -> None:
    """Compile the kernel and its launcher, but leave it to the first launch to load that launcher again.

    Triton 3.6 gives all launchers' modules one name, and CPython reloads such a module by overwriting the
    last one of that name. So a launcher that was loaded beside others may be another kernel's.
    """
    from triton.runtime import driver

    if (compiled := kernel.run(*arguments, grid=grid, warmup=True, **constants)) is not None:
        driver.active.launcher_cls(compiled.src, compiled.metadata)


def start(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    """Launch a kernel; inside `compile_kernels`, only record it."""
    noted = _noted.get()
    if noted is None:
        try:
            kernel[grid](*arguments, **constants)
        except Exception:
            _build(kernel, grid, arguments, constants)  # raises CompileError if it does not compile
            raise
        return
    # A guess at what Triton specializes on. A variant that it misses compiles at its own first launch.
    kinds = [len(one) if isinstance(one, tuple) else getattr(one, "dtype", type(one)) for one in arguments]
    numbers = [
        (one == 1, one % 16 == 0)
        for one, parameter in zip(arguments, getattr(kernel, "params", ()), strict=False)
        if isinstance(one, int) and not parameter.do_not_specialize
    ]
    key = id(kernel), repr(kinds), repr(numbers), repr(constants)
    noted.setdefault(key, partial(_fill_caches, kernel, grid, arguments, constants))


def hash_triton() -> None:
    """Have Triton hash its own library, of some 400 MB, as it does once before it looks into its cache."""
    with _hashing, contextlib.suppress(ImportError, AttributeError):
        importlib.import_module("triton.runtime.cache").triton_key()


def compile_kernels(function: Callable[[], object], device: torch.device) -> None:
    """Call `function` without running its kernels (so it must not keep their results), and compile them
    on several threads. Most of that work is in LLVM, ptxas and the C compiler, outside the GIL."""
    noted: dict[Hashable, Callable[[], Any]] = {}
    token = _noted.set(noted)
    try:
        function()
    finally:
        _noted.reset(token)

    def build(compile_one: Callable[[], Any]) -> None:
        # A kernel that fails here is compiled again by its launch, which raises if it fails there too.
        with contextlib.suppress(Exception), torch.cuda.device(device if device.type == "cuda" else -1):
            compile_one()

    hash_triton()  # or else every thread would
    # A pool refuses work once the main thread has ended. The kernels then compile at their launches.
    with (
        contextlib.suppress(RuntimeError),
        futures.ThreadPoolExecutor(os.cpu_count(), "freesam-compile") as pool,
    ):
        pool.map(build, noted.values())
