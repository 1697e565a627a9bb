"""The values that pass between layers and kernels."""

from collections.abc import Callable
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
    `layer_norm` and `quantize` take that."""

    weight: Tensor
    bias: Tensor | None
    eps: float


class Activation(NamedTuple):
    """GELU or one of its relatives. A kernel's `gelu` is one of these, or True for the exact GELU."""

    name: Literal["gelu", "tanh_gelu", "quick_gelu", "silu"] = "gelu"
    gated: bool = False  # whether to activate the first half of the channels, and multiply by the second

    @staticmethod
    def of(gelu: "bool | Activation") -> "Activation | None":
        return gelu if isinstance(gelu, Activation) else GELU if gelu else None


GELU = Activation()


def width_after(gelu: bool | Activation, channels: int) -> int:
    return channels // 2 if isinstance(gelu, Activation) and gelu.gated else channels


class Rotary(NamedTuple):
    """Rotary positions, as the tables that the model's own library computes."""

    cos: Tensor  # [..., T, D], for the last T tokens. Those before them, such as a class token, do not turn.
    sin: Tensor
    halves: bool = False  # whether channel i is paired with i + D / 2, and not with its neighbour
    tokens: int = 0  # in one image. A matmul needs this, and takes only tables of [T, D].
    packed: dict[Any, Tensor] | None = None  # where backends may keep their own layouts of the tables

    def turned(self, x: Tensor) -> Tensor:
        """Of queries or keys [B, heads, N, D]."""
        prefix, rest = x.tensor_split([x.shape[2] - self.cos.shape[-2]], 2)
        axis = -2 if self.halves else -1
        first, second = rest.float().unflatten(3, (2, -1) if self.halves else (-1, 2)).unbind(axis)
        quarter_turn = torch.stack([-second, first], axis).flatten(3)
        return torch.cat([prefix, (rest * self.cos.float() + quarter_turn * self.sin.float()).to(x.dtype)], 2)

    def table(self, dtype: torch.dtype, arrange: Callable[[Tensor], Tensor] = Tensor.contiguous) -> Tensor:
        """`arrange` of [tokens, D], with the cosine in each pair's first channel and the sine in its second."""
        kept, key, size = {} if self.packed is None else self.packed, (dtype, arrange, self.tokens), self.size
        if key not in kept:
            unit = self.cos.new_zeros(1, 1, self.tokens, size, dtype=dtype)
            unit[..., slice(size // 2) if self.halves else slice(0, size, 2)] = 1
            kept[key] = arrange(self.turned(unit)[0, 0])
        return kept[key]

    @property
    def size(self) -> int:
        return self.cos.shape[-1]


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
