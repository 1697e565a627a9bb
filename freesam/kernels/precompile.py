"""Compiling a function's Triton kernels in parallel. Otherwise each compiles at its first launch."""

import contextlib
import os
from collections.abc import Callable, Hashable, Iterator
from concurrent import futures
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch

from freesam.errors import first_line, one_line
from freesam.kernels import compiler_process
from freesam.kernels.triton_cache import Notes, hash_triton

_built: set[Hashable] = set()  # by this process: (device, variant)


class CompileError(RuntimeError):
    """This Triton cannot build a kernel for this GPU."""

    @property
    def too_large(self) -> bool:
        """Whether it was built, and needs more shared memory or threads than the GPU has."""
        return type(self.__cause__).__name__ == "OutOfResources"


class Launch(NamedTuple):
    kernel: Any
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]
    constants: dict[str, Any]  # and the compiler's options

    def in_order(self) -> list[Any]:
        """A value for each of the kernel's parameters, as the compiled kernel takes them."""
        named = self.kernel.arg_names[len(self.arguments) :]
        return [*self.arguments, *(self.constants[name] for name in named)]

    def variant(self) -> tuple[str, ...]:
        """A guess at what Triton specializes on. A variant that it misses compiles at its first launch."""
        values = (getattr(x, "base", x) for x in self.arguments)  # a descriptor's tensor
        kinds = [len(x) if isinstance(x, tuple) else getattr(x, "dtype", type(x)) for x in values]
        numbers = [
            (one == 1, one % 16 == 0)
            for one, parameter in zip(self.arguments, getattr(self.kernel, "params", ()), strict=False)
            if isinstance(one, int) and not parameter.do_not_specialize
        ]
        return self.kernel.cache_key, repr(kinds), repr(numbers), repr(self.constants)

    def _compile(self) -> Any:
        """The interpreter compiles nothing, and gives None."""
        return self.kernel.run(*self.arguments, grid=self.grid, warmup=True, **self.constants)

    def build(self) -> Any:
        """Everything that a first launch does, short of launching. Gives the compiled kernel."""
        try:
            if (compiled := self._compile()) is not None:
                _ = compiled.run  # builds the launcher, and loads the kernel
        except Exception as error:  # from Triton's front end, MLIR, ptxas, the C compiler or the driver
            cause = getattr(error, "error_message", None) or first_line(error)  # without the quoted source
            raise CompileError(f"{self.kernel.__name__} does not compile: {one_line(cause)[:200]}") from error
        return compiled

    def fill_caches(self) -> None:
        """Compile the kernel and its launcher, but leave it to the first launch to load that launcher again.

        Triton 3.6 gives all launchers' modules one name, and CPython reloads such a module by overwriting the
        last one of that name. So a launcher that was loaded beside others may be another kernel's.
        """
        from triton.runtime import driver

        if (compiled := self._compile()) is not None:
            driver.active.launcher_cls(compiled.src, compiled.metadata)


_note: ContextVar[Callable[[Launch], object] | None] = ContextVar("freesam_note", default=None)


def start(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    """Launch a kernel, or inside `noting`, only report it."""
    if (note := _note.get()) is not None:
        note(Launch(kernel, grid, arguments, constants))
        return
    try:
        kernel[grid](*arguments, **constants)
    except Exception:
        Launch(kernel, grid, arguments, constants).build()  # raises CompileError if it does not compile
        raise


def is_noting() -> bool:
    return _note.get() is not None


@contextlib.contextmanager
def noting(note: Callable[[Launch], object]) -> Iterator[None]:
    """Inside, this thread's launches go to `note` and do not run, so nothing may keep their results."""
    token = _note.set(note)
    try:
        yield
    finally:
        _note.reset(token)


def compile_kernels(function: Callable[[], object], device: torch.device) -> None:
    """Call `function` under `noting`, and compile its kernels for this GPU in parallel. A kernel that fails
    here is compiled again by its launch, which raises if it fails there too."""
    noted: dict[Hashable, Launch] = {}
    with noting(lambda launch: noted.setdefault(launch.variant(), launch)):
        function()
    if not (variants := [variant for variant in noted if (device, variant) not in _built]):
        return
    notes = Notes(torch.cuda.get_device_capability(device))
    new = [noted[variant] for variant in variants if not notes.has(variant)]
    with torch.cuda.device(device):  # Gluon's kernels take longest, and go first
        compiler_process.run_all([one.fill_caches for one in sorted(new, key=_is_gluon)[::-1]])

    def build(variant: Hashable) -> None:
        with contextlib.suppress(Exception), torch.cuda.device(device):
            noted[variant].fill_caches()
            _built.add((device, variant))
            if not notes.has(variant):
                notes.add(variant)

    hash_triton()  # or else every thread would
    # A pool refuses work once the main thread has ended. The kernels then compile at their launches.
    with (
        contextlib.suppress(RuntimeError),
        futures.ThreadPoolExecutor(os.cpu_count(), "freesam-compile") as pool,
    ):
        pool.map(build, variants)


def _is_gluon(launch: Launch) -> bool:
    return "gluon" in type(launch.kernel).__module__
