"""Compiling the kernels for a GPU that this machine does not have."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from freesam.kernels.compiler_process import pretend_to_have
from freesam.kernels.cuda import launch

# Bytes that one block may have, from the CUDA programming guide's table of compute capabilities.
SHARED_MEMORY = {80: 166_912, 86: 101_376, 89: 101_376, 90: 232_448, 120: 101_376}


@contextlib.contextmanager
def compiling_for(capability: int, target: int | None = None, each_once: bool = False) -> Iterator[list[Any]]:
    """Inside, a kernel called on CPU or meta tensors is compiled and put on the list, and is not run.

    target: the instruction set, if it is not to be the GPU's own.
    each_once: whether to leave out a kernel's later calls.
    """
    target = target or capability
    compiled: list[Any] = []
    run, seen = JITFunction.run, set()

    def compile_only(kernel: Any, *arguments: Any, **options: Any) -> None:
        if not (each_once and kernel in seen):
            seen.add(kernel)
            compiled.append(run(kernel, *arguments, **options | {"warmup": True}))

    pretend_to_have(GPUTarget("cuda", target, 32))
    gpu = launch.Gpu(capability, SHARED_MEMORY[capability], processors=132)
    with (
        mock.patch.object(JITFunction, "run", compile_only),
        mock.patch.object(launch, "gpu_of", lambda _: gpu),
    ):
        yield compiled
