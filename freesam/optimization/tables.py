"""Keeping the rotary tables that transformers' DINOv3 computes in every call, with a dozen launches."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from freesam.optimization.backbones import Backbone
from freesam.optimization.blocks import Mixin, subclass
from freesam.optimization.known import is_customised

_MAKERS = ("DINOv3ViTRopePositionEmbedding", "DINOv3ViTRotaryEmbedding")  # depending on the version
_SIZES = 16  # the most that are kept


class KeptTables(Mixin):
    inv_freq: Tensor

    def forward(self, pixel_values: Tensor) -> Any:
        compute = partial(super().forward, pixel_values)
        if self.training or torch.compiler.is_compiling() or type(pixel_values) is not Tensor:
            return compute()  # training draws random positions
        device = pixel_values.device
        key = pixel_values.shape[2:], pixel_values.dtype, device
        is_full = key not in self.cache and len(self.cache) >= _SIZES
        is_captured = device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        if is_full or is_captured or self.inv_freq.is_inference():  # whose writes torch does not count
            return compute()

        def build() -> Tensor:
            tables = torch.stack(compute())
            if device.type == "cuda":
                torch.cuda.current_stream(device).synchronize()  # other streams will read them
            return tables

        return self.derived(key, build, self.inv_freq).clone().unbind()  # a hook may write to its copy


def keep_tables(backbone: Backbone) -> None:
    """In place, so that references to the module stay valid."""
    for module in backbone.module.children():
        kind: type = type(module)
        if kind.__name__ in _MAKERS and not is_customised(module):
            module.__class__, module.cache = subclass(kind, KeptTables), {}
