"""Norms and rotary positions on the heads of q and k."""

import torch
from torch import Tensor

from freesam.kernels.operands import Angles, Norm, QueryKey
from freesam.kernels.reference.norm import layer_norm


def pairs(x: Tensor, halves: bool) -> tuple[Tensor, Tensor]:
    """Views of the first and of the second channel of each pair in x [..., D]."""
    half = x.shape[-1] // 2
    return (x[..., :half], x[..., half:]) if halves else (x[..., 0::2], x[..., 1::2])


def turned(x: Tensor, angles: Angles) -> Tensor:
    """Queries or keys [B, heads, tokens, D], turned in fp32."""
    (first, second), (cos, sin) = pairs(x.float(), angles.halves), pairs(angles.table, angles.halves)
    both = first * cos - second * sin, second * cos + first * sin
    return torch.stack(both, -2 if angles.halves else -1).flatten(3).to(x.dtype)


def adjust_(qkv: Tensor, query_key: QueryKey | None) -> Tensor:
    """Apply it in place to contiguous qkv [M, 3 C], whose rows are whole images."""
    if query_key is None or not qkv.numel():
        return qkv
    size, norm, angles = query_key
    tokens = len(qkv) if angles is None else len(angles.table)
    q_and_k = qkv.view(-1, tokens, 3, qkv.shape[1] // (3 * size), size).permute(2, 0, 3, 1, 4)
    for i in range(2):
        x = q_and_k[i].float()
        if norm is not None:
            x = layer_norm(x, Norm(norm.weight[i], None if norm.bias is None else norm.bias[i], norm.eps))
        q_and_k[i] = x if angles is None else turned(x, angles)
    return qkv
