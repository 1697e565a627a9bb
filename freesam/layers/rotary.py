"""Rotary positions, in the form that the qkv matmul takes."""

from torch import Tensor

from freesam.kernels.operands import Rotary


def for_matmul(rotary: Rotary, tokens: int) -> Rotary | None:
    """For images of this many tokens. None if the tables differ between heads or images."""
    if rotary.cos.shape[:-2].numel() != 1:
        return None
    cos, sin = (table.reshape(table.shape[-2:]) for table in (rotary.cos, rotary.sin))
    return rotary._replace(cos=cos, sin=sin, tokens=tokens)


def over_grid(turns: Tensor, window: tuple[int, int], high: int, wide: int) -> Rotary:
    """The cosines and sines [2, window's tokens, D], repeated for each window of a grid."""
    whole = turns.unflatten(1, window)
    if window != (high, wide):
        whole = whole.repeat(1, -(-high // window[0]), -(-wide // window[1]), 1)[:, :high, :wide]
    cos, sin = whole.flatten(1, 2)
    return Rotary(cos, sin, tokens=high * wide, packed={})
