"""The values that pass between layers and kernels."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

ROTATION = 64
"""Channels mixed by one Hadamard block. Int8 operands are padded with zeros to a multiple of it."""


def padded_width(channels: int) -> int:
    """The width of the int8 operand that holds `channels` channels."""
    return -(-channels // ROTATION) * ROTATION


class Norm(NamedTuple):
    """A LayerNorm over the last axis."""

    weight: Tensor
    bias: Tensor
    eps: float


class Smoothing(NamedTuple):
    """`x * gain + offset`, which centres and balances channels before the rotation. Both are fp32 [K]."""

    gain: Tensor
    offset: Tensor


class Quantized(NamedTuple):
    """Int8 activations. A row is cut into runs of `group` channels, each with its own scale."""

    values: Tensor  # int8 [M, padded K]
    scales: Tensor  # fp32 [ceil(padded K / group), M]
    group: int

    @classmethod
    def empty(cls, rows: int, width: int, group: int, device: torch.device) -> "Quantized":
        values = torch.empty((rows, width), dtype=torch.int8, device=device)
        return cls(values, values.new_empty((-(-width // group), rows), dtype=torch.float32), group)


@dataclass(eq=False)
class Weight:
    """A linear layer's matrix. `packed` belongs to the backend, for its own layouts of it."""

    values: Tensor  # [N, K] floating point, or [N, padded K] int8
    scales: Tensor | None = None  # fp32 [N], for int8
    packed: dict[str, Any] = field(default_factory=dict)


@dataclass(eq=False)
class Positions:
    """SAM's relative-position tables: row `i - j + size - 1` is for a query at i and a key at j."""

    height: Tensor  # [2 * window height - 1, D]
    width: Tensor  # [2 * window width - 1, D]
    packed: dict[str, Any] = field(default_factory=dict)

    @property
    def window(self) -> tuple[int, int]:
        return (len(self.height) + 1) // 2, (len(self.width) + 1) // 2
