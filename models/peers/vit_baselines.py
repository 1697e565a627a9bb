"""The compiled baseline for the vision transformers of timm and transformers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from freesam.optimization.backbones import find_backbones
from models.peers.baselines import captured


class _Tables(nn.Module):
    def __init__(self, cos: Tensor, sin: Tensor) -> None:
        super().__init__()
        self.cos, self.sin = nn.Buffer(cos), nn.Buffer(sin)

    def forward(self, *arguments: Any) -> tuple[Tensor, Tensor]:
        return self.cos, self.sin


def _keep_rotary_tables(model: nn.Module, run: Callable[[], object]) -> None:
    """transformers computes them on every call."""
    names = {x: name for name, x in model.named_modules() if name.endswith(("rotary_emb", "rope_embeddings"))}
    for module in names:
        module.register_forward_hook(lambda x, _, tables: model.set_submodule(names[x], _Tables(*tables)))
    run()


class Compiled:
    """Compiled blocks, cuDNN's attention and no rotary table made twice, all in one CUDA graph. It takes over
    the model, and serves images of one shape. On a CPU it only compiles.

    call: runs the model on images.
    """

    def __init__(self, model: nn.Module, call: Callable[[Any, Tensor], Tensor], images: Tensor) -> None:
        self.input = images.clone()
        self.run = lambda: call(model, self.input)
        _keep_rotary_tables(model.requires_grad_(False), self.run)
        torch.compiler.reset()
        for backbone in find_backbones(model):
            for block in backbone.blocks:
                block.compile(dynamic=False, fullgraph=True)
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, images: Tensor) -> Tensor:
        self.input.copy_(images)
        if not images.is_cuda:
            return self.run()
        if self.graph is None:
            self.graph, self.output = captured(self.run)
        self.graph.replay()
        return self.output.clone()
