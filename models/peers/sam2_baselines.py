"""The GPU routes that SAM 2's encoder is measured against. Each takes over a model of Meta's, and maps fp32
B x 3 x S x S images to its three levels of features, the finest first."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from models.peers.baselines import captured

Encoder = Callable[[Tensor], Sequence[Tensor]]


def as_shipped(model: Any, device: torch.device) -> Encoder:
    """Under bf16 autocast, as in Meta's examples."""
    model.to(device)
    return torch.autocast(device.type, torch.bfloat16)(lambda x: model.forward_image(x)["backbone_fpn"])


class Compiled:
    """The compiled baseline: fp16 and channels-last, compiled blocks, cuDNN's attention and no position table
    made twice, all in one CUDA graph. It serves one batch size, that of its first call."""

    def __init__(self, model: Any, device: torch.device) -> None:
        self.model = model.to(device, torch.float16, memory_format=torch.channels_last).requires_grad_(False)
        self.graph: torch.cuda.CUDAGraph | None = None
        trunk = model.image_encoder.trunk
        positions = trunk._get_pos_embed((model.image_size // 4,) * 2).contiguous()
        trunk._get_pos_embed = lambda size: positions
        model.image_encoder.neck.position_encoding.forward = lambda level: level  # only video reads these
        torch.compiler.reset()
        for block in trunk.blocks:
            block.compile(dynamic=False, fullgraph=True)

    @torch.no_grad()
    def __call__(self, images: Tensor) -> Sequence[Tensor]:
        if self.graph is None:
            self.input = images.to(torch.float16, memory_format=torch.channels_last, copy=True)
            with torch._dynamo.config.patch(recompile_limit=32):  # each kind of block is compiled once
                self.graph, self.output = captured(lambda: self.model.forward_image(self.input))
        self.input.copy_(images)
        self.graph.replay()
        return [level.to(torch.float32, copy=True) for level in self.output["backbone_fpn"]]
