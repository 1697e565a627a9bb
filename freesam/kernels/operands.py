"""The values that pass between layers and kernels."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

ROTATION = 64
"""Channels mixed by one Hadamard block. Int8 operands are padded with zeros to a multiple of it."""


def padded_width(channels: int) -> int:
    """The width of the int8 operand that holds `channels` channels."""
    return -(-channels // ROTATION) * ROTATION


class Norm(NamedTuple):
    """A LayerNorm over the last axis. Without a bias it is an RMSNorm, which does not subtract the mean: only
    `layer_norm`, `quantize` and a `QueryKey` take that."""

    weight: Tensor
    bias: Tensor | None
    eps: float


class Activation(NamedTuple):
    """GELU or one of its relatives."""

    name: Literal["gelu", "tanh_gelu", "quick_gelu", "silu"] = "gelu"
    gated: bool = False  # whether to activate the first half of the channels, and multiply by the second


GELU = Activation()


def width_after(activation: Activation | None, channels: int) -> int:
    return channels // 2 if activation and activation.gated else channels


@dataclass(eq=False)
class Angles:
    """Rotary positions. `packed` belongs to the backend, for its own layouts of them."""

    # fp32 [..., an image's tokens, D]: the cosine in each pair's first channel, and the sine in its second
    table: Tensor
    halves: bool  # whether channel i is paired with i + D / 2, and not with its neighbour
    packed: dict[str, Any] = field(default_factory=dict)


class QueryKey(NamedTuple):
    """What a matmul that gives q, k and v does to each head of q and k: the norm, then rotary positions."""

    size: int  # of a head
    norm: Norm | None = None  # its weight and bias are [2, size]: q's, then k's
    angles: Angles | None = None  # with no leading axes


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
