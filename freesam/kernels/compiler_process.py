"""Another process that fills Triton's cache on every core. Threads cannot: Triton's front end is Python.

It imports torch once, never touches the GPU, and forks its workers. Whatever it fails to compile, the caller
compiles itself, and so sees the error.
"""

import atexit
import gc
import importlib
import io
import logging
import multiprocessing
import os
import pickle
import pkgutil
import select
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import torch

from freesam import processes
from freesam.errors import first_line
from freesam.kernels.triton_cache import hash_triton

_IDLE_SECONDS = 30  # after which it ends: a model's decoder usually follows its encoder sooner
_MOST_WORKERS = 16
_WORTH_A_START = 16  # kernels. Fewer are compiled sooner by threads than torch is imported.
_WORTH_A_WAIT = 3  # if it has been started, and may still be importing

_log = logging.getLogger("freesam")
_lock = threading.RLock()
_process: "subprocess.Popen[bytes] | None" = None


def _is_running() -> bool:
    return _process is not None and _process.poll() is None


def start() -> None:
    """Start it ahead of its work, if this machine can use it. Does not wait for it."""
    global _process
    with _lock, suppress(OSError):
        if not _is_running() and sys.platform == "linux" and processes.cores_to_share():
            _process = processes.start(serve, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)


def run_all(steps: Sequence[Callable[[], object]]) -> None:
    """Call each step there, and wait for them. The steps compile for the current GPU. Does nothing if that
    would not save time."""
    from triton.runtime import driver

    with _lock:
        if len(steps) >= _WORTH_A_START:
            start()
        if len(steps) < _WORTH_A_WAIT or not _is_running():
            return
        assert _process and _process.stdin and _process.stdout
        work, answer = io.BytesIO(), b""
        try:
            _Pickler(work).dump((driver.active.get_current_target(), driver.active.launcher_cls, steps))
            _process.stdin.write(work.getbuffer())
            _process.stdin.flush()
            if not (answer := _process.stdout.read(1)):
                raise EOFError("it has ended")
        except Exception as error:
            _log.info("kernels compile more slowly without their own process: %s", first_line(error))
        finally:
            if not answer:  # also after Ctrl-C, which its workers do not get
                _stop()


@atexit.register
def _stop() -> None:
    """In a forked child of this program, the process counts as ended, and is left alone."""
    if _process is not None:
        if _is_running():
            os.killpg(_process.pid, signal.SIGKILL)
        with suppress(OSError), _process:  # which closes the pipes, and waits
            pass


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return _stand_in, (value.dtype, value.data_ptr() % 16 // value.element_size())
        if isinstance(value, sys.modules["triton"].JITFunction):
            return _kernel, (f"{value.fn.__module__}:{value.fn.__qualname__}", value.cache_key)
        return NotImplemented


def _kernel(name: str, cache_key: str) -> Any:
    """With the caller's key: Triton's depends on which of the kernel's functions it had hashed before."""
    kernel = pkgutil.resolve_name(name)
    if kernel.cache_key != cache_key:
        kernel.hash = cache_key
    return kernel


def _stand_in(dtype: torch.dtype, offset: int) -> torch.Tensor:
    """Triton compiles for a tensor's dtype and alignment."""
    return torch.empty(offset + 1, dtype=dtype)[offset:]


def serve() -> None:
    """The process's whole life."""
    gc.disable()
    answers = os.dup(1)
    os.dup2(2, 1)  # Triton prints the kernels that fail
    with suppress(ImportError):  # its Gluon is too old
        importlib.import_module("freesam.kernels.cuda.hopper")
    hash_triton()
    while select.select([sys.stdin], [], [], _IDLE_SECONDS)[0]:
        target, launcher, steps = pickle.load(sys.stdin.buffer)
        pretend_to_have(target, launcher_cls=launcher)
        _share_out(steps)
        os.write(answers, b".")


def pretend_to_have(target: Any, **more: Any) -> None:
    """Have Triton compile for a GPU that this process does not use. It can then launch nothing."""
    from triton.runtime import driver

    device = {"get_current_device": lambda: target, "get_current_stream": lambda device: 0}
    driver.set_active(SimpleNamespace(get_current_target=lambda: target, **device, **more))


def _share_out(steps: Sequence[Callable[[], object]]) -> None:
    """Not with a pool, which would wait forever for a worker that has crashed."""
    context = multiprocessing.get_context("fork")
    taken = context.Value("i", 0)

    def work() -> None:
        while True:
            with taken.get_lock():
                index, taken.value = taken.value, taken.value + 1
            if index >= len(steps):
                return
            with suppress(Exception):
                steps[index]()

    count = min(len(steps), processes.cores_to_share() or 1, _MOST_WORKERS)
    workers = [context.Process(target=work) for _ in range(count)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
