"""timm's sequence of blocks as a whole: one cast at each end, and on a GPU one CUDA graph."""

from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, nn

from freesam.kernels.checks import refuse_gradient
from freesam.layers.base import Layer, has_hooks
from freesam.layers.graph import replay_each
from freesam.optimization.blocks import OptimizedBlock


class OptimizedStack(Layer, nn.Sequential):
    """Launching a block's kernels from Python takes about as long as running them on a large batch."""

    def __init__(self, blocks: OrderedDict[str, Any]) -> None:  # as a Sequential builds its slices
        super().__init__()
        self._modules.update(blocks)

    def _in_turn(self, x: Tensor) -> Tensor:
        return nn.Sequential.forward(self, x)

    @torch.compiler.disable
    def forward(self, x: Tensor) -> Tensor:
        blocks = [block for block in self if isinstance(block, OptimizedBlock)]
        if not blocks or len(blocks) < len(self) or has_hooks(self):
            return self._in_turn(x)  # hooks and other modules see the model's own dtype
        refuse_gradient("the input of an optimized block", x)
        dtype = blocks[0].activation_dtype(x.device)
        if x.numel() and not self.training:  # the whole batch is the graph's one item
            y = replay_each(self, lambda one: (self._in_turn(one[0])[None],), x[None], dtype, on_repeat=True)
            if y is not None:
                return y[0][0].to(x.dtype)
        return self._in_turn(x.to(dtype)).to(x.dtype)
