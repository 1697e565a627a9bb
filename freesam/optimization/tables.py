"""Keeping the rotary tables that transformers' DINOv3 computes in every call, with a dozen launches."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from freesam.layers.base import is_hooked
from freesam.optimization.backbones import Backbone
from freesam.optimization.blocks import Mixin, subclass
from freesam.optimization.known import is_customised

_MAKERS = ("DINOv3ViTRopePositionEmbedding", "DINOv3ViTRotaryEmbedding")  # depending on the version
_SIZES = 16  # the most that are kept


class KeptTables(Mixin):
    inv_freq: Tensor

    def forward(self, pixel_values: Tensor) -> Any:
        compute = partial(super().forward, pixel_values)
        # Training draws random positions, and a hook may write to the tables.
        if self.training or is_hooked(self) or torch.compiler.is_compiling():
            return compute()
        key = pixel_values.shape[2:], pixel_values.dtype, pixel_values.device
        is_full = key not in self.cache and len(self.cache) >= _SIZES
        if is_full or (pixel_values.is_cuda and torch.cuda.is_current_stream_capturing()):
            return compute()
        return self.derived(key, compute, self.inv_freq)


def keep_tables(backbone: Backbone) -> None:
    """In place, so that references to the module stay valid."""
    for module in backbone.module.children():
        kind: type = type(module)
        if kind.__name__ in _MAKERS and not is_customised(module):
            module.__class__, module.cache = subclass(kind, KeptTables), {}
