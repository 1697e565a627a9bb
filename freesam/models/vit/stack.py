"""timm's sequence of blocks as a whole: one cast at each end, and on a GPU one CUDA graph."""

import contextlib
from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, nn

from freesam.kernels.checks import refuse_gradient
from freesam.layers.base import Layer
from freesam.layers.graph import CAPTURING, Graph, NotCaptured, can_replay, has_hooks, may_capture
from freesam.models.vit.blocks import OptimizedBlock

_GRAPHS = 4
"""Each graph keeps the memory of its activations, so only this many shapes get one."""


class OptimizedStack(Layer, nn.Sequential):
    """Launching a block's kernels from Python takes about as long as running them on a large batch."""

    def __init__(self, blocks: OrderedDict[str, Any]) -> None:  # as a Sequential builds its slices
        super().__init__()
        self._modules.update(blocks)

    def _in_turn(self, x: Tensor) -> Tensor:
        return nn.Sequential.forward(self, x)

    def _graph(self, x: Tensor, dtype: torch.dtype) -> Graph | None:
        """The graph for x's shape, captured when that shape comes a second time in a row."""
        repeated, self.cache["last"] = self.cache.get("last") == x.shape, x.shape
        if repeated and x.shape not in self.cache and may_capture():
            with CAPTURING, contextlib.suppress(NotCaptured):
                if x.shape not in self.cache and len(self.cache.keys() - {"last"}) < _GRAPHS:
                    # A Graph replays item by item, so the whole batch is its one item.
                    batch = x[None].to(dtype)
                    self.cache[x.shape] = Graph(self, lambda one: self._in_turn(one[0])[None], batch)
        return self.cache.get(x.shape)

    @torch.compiler.disable
    def forward(self, x: Tensor) -> Tensor:
        blocks = [block for block in self if isinstance(block, OptimizedBlock)]
        if not blocks or len(blocks) < len(self) or has_hooks(self):
            return self._in_turn(x)  # hooks and other modules see the model's own dtype
        refuse_gradient("the input of an optimized block", x)
        dtype = blocks[0].activation_dtype(x.device)
        replayable = can_replay(x.device) and x.numel() and not self.training
        if replayable and (graph := self._graph(x, dtype)):
            # Launch first and ask afterwards: walking the modules then costs no GPU time.
            y = graph(x[None])[0]
            if graph.is_current(self):
                return y.to(x.dtype)
            self.cache.clear()
        return self._in_turn(x.to(dtype)).to(x.dtype)
