"""The CUDA-graph cache. Everything that needs a GPU is in `capture`."""

import os
import threading
import warnings
from collections.abc import Callable, Hashable

import torch
from torch import Tensor, nn

from freesam.errors import FallbackWarning
from freesam.kernels import dispatch
from freesam.kernels.backend import REFERENCE
from freesam.layers.base import Layer, has_hooks, walk
from freesam.layers.capture import BrokenCapture, Graph
from freesam.layers.watch import Watch, parts_of

_SHAPES = 4  # the most graphs per module: each one keeps its activations' memory

CAPTURING = threading.RLock()
_broken = threading.Event()


def can_replay(device: torch.device) -> bool:
    """Whether work for this device may go through a CUDA graph now."""
    return (
        device.type == "cuda"
        and not torch.version.hip
        and dispatch.backend(device) is not REFERENCE  # a comparison must really run the reference kernels
        and not torch.cuda.is_current_stream_capturing()
    )


def may_capture() -> bool:
    """False after a failed capture: the thread that broke it got an error too, and would get more."""
    return not _broken.is_set() and os.environ.get("FREESAM_CUDA_GRAPHS") != "off"


class GraphCache:
    """At most `limit` graphs, by keys of the caller's choice. The oldest makes room for a new one."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.graphs: dict[Hashable, Graph] = {}  # replaced and never changed, so any thread may read it

    def capture(
        self, key: Hashable, function: Callable[..., tuple[Tensor, ...]], *examples: Tensor
    ) -> Graph | None:
        """The key's graph, of `function` on tensors like `examples`. None if there can be no new graph."""
        with CAPTURING:
            if key in self.graphs or not may_capture():
                return self.graphs.get(key)
            try:
                entries = [*self.graphs.items(), (key, Graph(function, *examples))]
            except BrokenCapture as error:
                _broken.set()
                warnings.warn(
                    "running without new CUDA graphs from now on, which is slower. A capture failed, as it "
                    f"does if another thread calls torch.cuda.synchronize() meanwhile: {error}",
                    FallbackWarning,
                    stacklevel=2,
                )
                return None
            self.graphs = dict(entries[-self.limit :])
            for _, dropped in entries[: -self.limit]:
                dropped.wait()
            return self.graphs[key]


class _ModuleGraphs(GraphCache):
    """Graphs that are valid for as long as a module keeps its weights."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__(_SHAPES)
        self.watch = Watch(parts_of(module))
        self.alive: list[object] = []  # a graph holds only addresses, and these references keep them valid

    def is_current(self, module: nn.Module) -> bool:
        return self.watch.is_current(parts_of(module))


def is_as_captured(module: Layer) -> bool:
    """Whether the module has graphs, and has kept its parts, weights and hooks since."""
    cache = module.cache.get("graphs")
    return cache is not None and cache.is_current(module)


def replay_each(
    module: Layer,
    function: Callable[..., tuple[Tensor, ...]],
    batch: Tensor,
    dtype: torch.dtype,
    *shared: Tensor,
    on_repeat: bool = False,
    unhooked: bool = False,
    is_checked: bool = False,
) -> tuple[Tensor, ...] | None:
    """`function` of each item of the batch as `dtype`, through a graph that the module keeps, or else None.

    `function` may read the module's tensors and nothing else that can change.
    shared: further arguments of `function`, the same for each item.
    on_repeat: whether a shape gets its graph only when it comes a second time in a row.
    unhooked: whether the caller has made sure that no hook needs to fire.
    is_checked: whether the caller has just found that it `is_as_captured`.
    """
    if not can_replay(batch.device):
        return None
    key, cache = (batch.shape[1:], *((x.shape, x.dtype) for x in shared)), module.cache.get("graphs")
    graph = None if cache is None else cache.graphs.get(key)
    repeated, module.cache["last"] = module.cache.get("last") == key, key
    # Launch first and check afterwards: walking the modules then costs no GPU time.
    if cache is not None and graph is not None:
        result = _for_each(graph, batch, shared)
        if is_checked or cache.is_current(module):
            return result
        module.cache.clear()
        repeated = False
    if not unhooked and has_hooks(module):
        module.cache.pop("graphs", None)
        message = "a forward hook inside the encoder turns its CUDA graph off, which is slower"
        warnings.warn(message, FallbackWarning, stacklevel=3)
        return None
    if (on_repeat and not repeated) or not may_capture():
        return None
    with CAPTURING:
        cache = module.cache.get("graphs")
        if cache is None or not cache.is_current(module):
            cache = module.cache["graphs"] = _ModuleGraphs(module)
        if key not in cache.graphs and len(cache.graphs) < cache.limit:
            cache.capture(key, function, batch[:1].to(dtype), *shared)
            cache.alive += [dict(part.cache) for part in walk(module)[1:] if isinstance(part, Layer)]
    return _for_each(cache.graphs[key], batch, shared) if key in cache.graphs else None


def _for_each(graph: Graph, batch: Tensor, shared: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """One replay for each item, so that none depends on the others."""
    with graph.turn():
        for place, tensor in zip(graph.inputs[1:], shared, strict=True):
            place.copy_(tensor)
        if (count := batch.shape[0]) == 1:  # with no slices, whose cost shows in a small image's time
            graph.inputs[0].copy_(batch)
            graph.replay()
            return tuple(output.clone(memory_format=torch.contiguous_format) for output in graph.outputs)
        results = tuple(output.new_empty((count, *output.shape[1:])) for output in graph.outputs)
        for index in range(count):
            graph.inputs[0].copy_(batch[index : index + 1])
            graph.replay()
            for result, output in zip(results, graph.outputs, strict=True):
                result[index : index + 1].copy_(output)
    return results
