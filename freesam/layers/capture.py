"""Stream capture through the CUDA driver, in a way that other threads notice as little as CUDA allows.

`torch.cuda.graph` is not safe inside someone else's program. While it captures, random numbers fail on every
thread, and a capture that another thread breaks leaves torch's generator and allocators in that state.
"""

import contextlib
import ctypes
import functools
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from ctypes import byref, c_char_p, c_ulonglong, c_void_p

import torch
from torch import Tensor

from freesam.errors import first_line
from freesam.kernels import dispatch
from freesam.kernels.precompile import compile_kernels

_NON_BLOCKING = 1  # a stream that the default stream does not wait for
_RELAXED = 2  # a capture that forbids no call, such as cudaMalloc, to any thread
_AUTO_FREE = 1  # for torch's cudaMallocAsync allocator, whose allocations become part of the graph


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def _check(status: int) -> None:
    if status:
        message = c_char_p()
        _driver().cuGetErrorString(status, byref(message))
        raise RuntimeError(f"CUDA error: {(message.value or b'unknown').decode()}")


def _new_stream(index: int) -> torch.cuda.Stream:
    """A stream of our own. Torch's come from a pool, and another thread's work on one would be captured."""
    handle = c_void_p()
    _check(_driver().cuStreamCreate(byref(handle), _NON_BLOCKING))
    return torch.cuda.ExternalStream(handle.value, index)


_shared_stream = functools.cache(_new_stream)


class BrokenCapture(Exception):
    """The function runs, but could not be captured."""


class Graph:
    """`function` of fixed `inputs`, captured. Each replay rewrites `outputs`.

    Only one thread at a time may capture. Any thread may replay, on any stream, inside `turn`.
    """

    def __init__(self, function: Callable[..., tuple[Tensor, ...]], *examples: Tensor) -> None:
        self._lock = threading.Lock()
        self._device = examples[0].get_device()  # torch takes an index more quickly than a device
        with torch.cuda.device(self._device), torch.inference_mode(False), torch.no_grad():
            self.inputs = [example.clone(memory_format=torch.contiguous_format) for example in examples]
            if triton := dispatch.backend(examples[0].device).uses_triton:
                compile_kernels(lambda: function(*self.inputs), examples[0].device)
            function(*self.inputs)  # fills the layers' caches
            torch.cuda.current_stream().synchronize()  # other streams will read those
            torch.cuda.empty_cache()  # the graph has memory of its own
            try:
                self._capture(function, cublas=not triton)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # `function` has just run without a capture, so that is at fault
                raise BrokenCapture(first_line(error)) from error
            self._idle = torch.cuda.Event()

    def _capture(self, function: Callable[..., tuple[Tensor, ...]], *, cublas: bool) -> None:
        """cublas: whether `function` runs torch's matmuls. Their workspace is tied to the stream permanently,
        so graphs that were captured on one stream could not run at the same time."""
        index, pool, driver = torch.cuda.current_device(), torch.cuda.graph_pool_handle(), _driver()
        stream, graph = (_new_stream if cublas else _shared_stream)(index), c_void_p()
        self._executable = c_void_p()
        torch._C._cuda_beginAllocateCurrentThreadToPool(index, pool)
        weakref.finalize(self, _release, self._executable, index, pool).atexit = False
        try:
            with torch.cuda.stream(stream):
                _check(driver.cuStreamBeginCapture_v2(c_void_p(stream.cuda_stream), _RELAXED))
                try:
                    self.outputs = function(*self.inputs)
                finally:
                    status = driver.cuStreamEndCapture(c_void_p(stream.cuda_stream), byref(graph))
            _check(status)
            _check(
                driver.cuGraphInstantiateWithFlags(byref(self._executable), graph, c_ulonglong(_AUTO_FREE))
            )
        finally:
            torch._C._cuda_endAllocateToPool(index, pool)
            if graph:
                driver.cuGraphDestroy(graph)

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Inside: write the inputs, replay, and copy the outputs out."""
        with self._lock, torch.cuda.device(self._device):
            stream = torch.cuda.current_stream(self._device)
            self._idle.wait(stream)
            try:
                yield
            finally:
                self._idle.record(stream)

    def replay(self) -> None:
        """Queue the kernels on the current stream."""
        stream = torch._C._cuda_getCurrentRawStream(self._device)
        _check(_driver().cuGraphLaunch(self._executable, c_void_p(stream)))

    def wait(self) -> None:
        """Block until the GPU is done with the graph's tensors, on any stream."""
        with self._lock:
            self._idle.synchronize()


def _release(executable: c_void_p, index: int, pool: tuple[int, int]) -> None:
    if executable:
        _driver().cuGraphExecDestroy(executable)
    torch._C._cuda_releasePool(index, pool)
