"""Replaying a module's kernels as one CUDA graph."""

import threading
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from freesam.kernels.ahead import compile_kernels
from freesam.layers.base import Layer, stamp

# Reentrant, so that a caller can hold it around "is there a graph yet?" and the capture itself.
CAPTURING = threading.RLock()


def _walk(module: nn.Module) -> list[nn.Module]:
    """`module.modules()`, several times as fast: this runs for every image."""
    found = [module]
    for parent in found:
        found.extend(child for child in parent._modules.values() if child is not None)
    return found


def _tensors(modules: list[nn.Module]) -> Iterator[Tensor]:
    for module in modules:
        for tensor in (*module._parameters.values(), *module._buffers.values()):
            if tensor is not None:
                yield tensor


def has_hooks(module: nn.Module) -> bool:
    """Whether a forward hook waits on a module inside this one: a graph would never fire it."""
    return any(part._forward_hooks or part._forward_pre_hooks for part in _walk(module)[1:])


class Graph:
    """`function` of one tensor, captured. It may be called from any thread and on any stream."""

    def __init__(self, module: nn.Module, function: Callable[[Tensor], Tensor], example: Tensor) -> None:
        """`function` may read the tensors of `module` and nothing else that can change."""
        self._lock = threading.Lock()
        self._graph = torch.cuda.CUDAGraph()
        with CAPTURING, torch.cuda.device(example.device), torch.inference_mode(False), torch.no_grad():
            self._input = example.clone(memory_format=torch.contiguous_format)
            compile_kernels(lambda: function(self._input), example.device)
            function(self._input)  # fills the layers' caches
            with torch.cuda.graph(self._graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"):
                self._output = function(self._input)
            self._idle = torch.cuda.Event()
        modules = _walk(module)
        self._stamps = [stamp(tensor) for tensor in _tensors(modules)]
        # The graph holds addresses only. These keep them valid, so that even a stale graph is safe to replay.
        self._alive: list[object] = [tensor.detach() for tensor in _tensors(modules)]
        self._alive += [dict(part.cache) for part in modules if isinstance(part, Layer)]

    def is_current(self, module: nn.Module) -> bool:
        """Whether the module still has the weights that were captured."""
        return self._stamps == [stamp(tensor) for tensor in _tensors(_walk(module))]

    def __call__(self, batch: Tensor) -> Tensor:
        """Replay for each item of the batch in turn, so that none depends on the others."""
        results = self._output.new_empty((len(batch), *self._output.shape[1:]))
        with self._lock, torch.cuda.device(results.device):
            self._idle.wait()
            for index in range(len(batch)):
                self._input.copy_(batch[index : index + 1])
                self._graph.replay()
                results[index : index + 1].copy_(self._output)
            self._idle.record()
        return results
