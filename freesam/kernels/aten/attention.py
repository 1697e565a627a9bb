"""Attention by `scaled_dot_product_attention`, with the position terms folded into q and k.

A query's row and column terms become further channels of q. Each key gets its row and its column there, as
one-hot vectors, so q . k includes the bias and no matrix of it is stored.
"""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from freesam.kernels import reference
from freesam.kernels.operands import Positions
from freesam.kernels.reference import memory
from freesam.kernels.reference.attention import from_windows, position_terms, to_windows

_ALIGNMENT = 8  # channels: torch's fused kernels take no other head sizes


@functools.cache
def _one_hot_places(window: tuple[int, int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """[tokens, height + width]: each key's row, then its column."""
    with torch.inference_mode(False):
        key = torch.arange(window[0] * window[1], device="cpu")
        places = F.one_hot(key // window[1], window[0]), F.one_hot(key % window[1], window[1])
        return torch.cat(places, 1).to(device, dtype)


def _joined(*parts: Tensor, width: int) -> Tensor:
    """The parts' channels side by side, and zeros up to `width`."""
    rows = parts[0].shape[:-1]
    spare = parts[0].new_zeros(width - sum(part.shape[-1] for part in parts))
    return torch.cat([part.expand(*rows, -1) for part in (*parts, spare)], -1)


def grid_attention(
    qkv: Tensor, positions: Positions, scale: float, value_bias: Tensor, *, rounded: bool = False
) -> Tensor:
    window, size = positions.window, qkv.shape[5]
    q, k, v = to_windows(qkv, window)
    width = -(-(size + sum(window)) // _ALIGNMENT) * _ALIGNMENT
    q = _joined(q * scale, *position_terms(q, positions), width=width)
    k = _joined(k, _one_hot_places(window, k.dtype, k.device), width=width)
    # Only NVIDIA's fused kernel takes values narrower than the keys.
    if not v.is_cuda or torch.version.hip or size % _ALIGNMENT:
        v = _joined(v, width=width)
    mixed = F.scaled_dot_product_attention(q, k, v, scale=1.0)[..., :size]
    return from_windows(mixed, window, *qkv.shape[1:3]).add_(value_bias)


def _fused(q: Tensor, k: Tensor, v: Tensor, scale: float, *, rounded: bool) -> tuple[Tensor]:
    return (F.scaled_dot_product_attention(q, k, v, scale=scale),)


window_attention = functools.partial(reference.window_attention, attend=_fused)
tiled_attention = functools.partial(reference.tiled_attention, attend=_fused)


def _any_widths(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    narrower = v.is_cuda and not torch.version.hip
    return F.scaled_dot_product_attention(q, k, v if narrower else _joined(v, width=q.shape[3]))[
        ..., : v.shape[3]
    ]


memory_attention = functools.partial(memory.memory_attention, attend=_any_widths)
