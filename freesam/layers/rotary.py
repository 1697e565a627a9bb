"""Rotary positions, from the tables that the model's own library computes."""

from typing import NamedTuple

import torch
from torch import Tensor


class Rotary(NamedTuple):
    cos: Tensor  # [..., T, D], for the last T tokens. Those before them, such as a class token, do not turn.
    sin: Tensor
    halves: bool = False  # whether channel i is paired with i + D / 2, and not with its neighbour

    def turned(self, x: Tensor) -> Tensor:
        """Of queries or keys [B, heads, N, D]."""
        prefix, rest = x.tensor_split([x.shape[2] - self.cos.shape[-2]], 2)
        axis = -2 if self.halves else -1
        first, second = rest.float().unflatten(3, (2, -1) if self.halves else (-1, 2)).unbind(axis)
        quarter_turn = torch.stack([-second, first], axis).flatten(3)
        return torch.cat([prefix, (rest * self.cos.float() + quarter_turn * self.sin.float()).to(x.dtype)], 2)
