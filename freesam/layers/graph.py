"""Replaying a module's kernels as one CUDA graph."""

import contextlib
import os
import threading
import warnings
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from freesam.errors import FallbackWarning, first_line
from freesam.kernels import dispatch, reference
from freesam.kernels.ahead import compile_kernels
from freesam.layers.base import Layer, stamp
from freesam.layers.capture import CudaGraph

# Reentrant, so that a caller can hold it around "is there a graph yet?" and the capture itself.
CAPTURING = threading.RLock()
_broken = threading.Event()


class NotCaptured(Exception):
    """There is no graph, and the user has been told why. Call the function itself."""


def can_replay(device: torch.device) -> bool:
    """Whether work for this device may go through a CUDA graph now."""
    return (
        device.type == "cuda"
        and not torch.version.hip
        and dispatch.backend(device) is not reference  # a comparison asks for those very kernels
        and not torch.cuda.is_current_stream_capturing()
    )


def may_capture() -> bool:
    """Not after a capture has failed: the thread that broke it got an error too, and would get more."""
    return not _broken.is_set() and os.environ.get("FREESAM_CUDA_GRAPHS") != "off"


def _captured(
    function: Callable[[], tuple[Tensor, ...]], cublas: bool = False
) -> CudaGraph[tuple[Tensor, ...]]:
    if not may_capture():
        raise NotCaptured
    try:
        return CudaGraph(function, cublas=cublas)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # `function` has just run without one, so the capture is at fault
        _broken.set()
        warnings.warn(
            "running without new CUDA graphs from now on, which is slower. A capture failed, as it does if "
            f"another thread calls torch.cuda.synchronize() meanwhile: {first_line(error)}",
            FallbackWarning,
            stacklevel=2,
        )
        raise NotCaptured from error


def walk(module: nn.Module) -> list[nn.Module]:
    """`module.modules()`, several times as fast: this runs for every image."""
    found = [module]
    for parent in found:
        found.extend(child for child in parent._modules.values() if child is not None)
    return found


def tensors_of(modules: list[nn.Module]) -> Iterator[Tensor]:
    for module in modules:
        for tensor in (*module._parameters.values(), *module._buffers.values()):
            if tensor is not None:
                yield tensor


def has_hooks(module: nn.Module) -> bool:
    """Whether a forward hook waits on a module inside this one: a graph would never fire it."""
    return any(part._forward_hooks or part._forward_pre_hooks for part in walk(module)[1:])


class Capture:
    """`function` of fixed input tensors, captured. Any thread may use it, on any stream, in its `turn`."""

    def __init__(self, function: Callable[..., tuple[Tensor, ...]], *examples: Tensor) -> None:
        """Raises NotCaptured if the capture is broken."""
        self._lock, self._device = threading.Lock(), examples[0].device
        with CAPTURING, torch.cuda.device(self._device), torch.inference_mode(False), torch.no_grad():
            self.inputs = [example.clone(memory_format=torch.contiguous_format) for example in examples]
            if triton := dispatch.uses_triton(self._device):
                compile_kernels(lambda: function(*self.inputs), self._device)
            function(*self.inputs)  # fills the layers' caches
            torch.cuda.current_stream().synchronize()  # other streams will read those
            torch.cuda.empty_cache()  # the graph has memory of its own
            self._graph = _captured(lambda: function(*self.inputs), cublas=not triton)
            self.outputs = self._graph.result
            self._idle = torch.cuda.Event()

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
        self._graph.replay()

    def wait(self) -> None:
        """Until the GPU is done with its tensors, on whichever stream."""
        with self._lock:
            self._idle.synchronize()


class Graph(Capture):
    """A module's function of one tensor, captured."""

    def __init__(self, module: nn.Module, function: Callable[[Tensor], Tensor], example: Tensor) -> None:
        """`function` may read the tensors of `module` and nothing else that can change."""
        super().__init__(lambda x: (function(x),), example)
        modules = walk(module)
        self._stamps = [stamp(tensor) for tensor in tensors_of(modules)]
        # The graph holds addresses only. These keep them valid, so that even a stale graph is safe to replay.
        self._alive: list[object] = [tensor.detach() for tensor in tensors_of(modules)]
        self._alive += [dict(part.cache) for part in modules if isinstance(part, Layer)]

    def is_current(self, module: nn.Module) -> bool:
        """Whether the module still has the weights that were captured."""
        return self._stamps == [stamp(tensor) for tensor in tensors_of(walk(module))]

    def __call__(self, batch: Tensor) -> Tensor:
        """Replay for each item of the batch in turn, so that none depends on the others."""
        (source,), (output,) = self.inputs, self.outputs
        results = output.new_empty((len(batch), *output.shape[1:]))
        with self.turn():
            for index in range(len(batch)):
                source.copy_(batch[index : index + 1])
                self.replay()
                results[index : index + 1].copy_(output)
        return results
