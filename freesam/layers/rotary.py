"""Rotary positions, from the tables that the model's own library computes."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from freesam.kernels.operands import Angles
from freesam.kernels.reference.query_key import pairs


@dataclass(eq=False)
class Rotary:
    cos: Tensor  # [..., T, D], for the last T tokens. Those before them, such as a class token, do not turn.
    sin: Tensor
    halves: bool = False  # as for `Angles`
    _angles: dict[int, Angles] = field(default_factory=dict, init=False, repr=False)

    @property
    def tables(self) -> int:
        """More than one if they differ between heads or images."""
        return self.cos.shape[:-2].numel()

    def angles(self, tokens: int) -> Angles:
        """For images of this many tokens. They are made once, for all the blocks that share this object."""
        if tokens not in self._angles:
            *leading, turning, size = self.cos.shape
            table = self.cos.new_zeros(*leading, tokens, size, dtype=torch.float32)
            cos, sin = pairs(table, self.halves)
            cos[..., : tokens - turning, :] = 1
            cos[..., tokens - turning :, :] = pairs(self.cos, self.halves)[0]
            sin[..., tokens - turning :, :] = pairs(self.sin, self.halves)[1]
            self._angles[tokens] = Angles(table.view(-1, size) if self.tables == 1 else table, self.halves)
        return self._angles[tokens]


def over_grid(turns: Tensor, window: tuple[int, int], high: int, wide: int) -> Angles:
    """The cosines and sines [2, window's tokens, D], repeated for each window of a grid."""
    whole = turns.unflatten(1, window).repeat(1, -(-high // window[0]), -(-wide // window[1]), 1)
    cos, sin = whole[:, :high, :wide].flatten(1, 2)
    return Rotary(cos, sin).angles(high * wide)
