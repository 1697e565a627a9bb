"""Builds a FusedBlock from any library's transformer block. The original is never changed."""

from typing import Any

import torch
from torch import Tensor

from freesam.layers.attention import FusedAttention
from freesam.layers.base import Layer
from freesam.layers.block import FusedBlock
from freesam.layers.linear import FloatLinear
from freesam.models.blocks.parts import (
    Unsupported,
    first_of,
    present,
    read_linear,
    read_mlp,
    read_norm,
    read_optional,
)


def _layer_scale(block: Any, index: int) -> Tensor | None:
    scale = present(block, f"ls{index}") or present(block, f"layer_scale{index}")
    return present(block, f"gamma_{index}") if scale is None else first_of(scale, "gamma", "lambda1")


def _is_pooled(block: Any) -> bool:
    """Whether a block of Hiera starts a stage."""
    pooled, stride = hasattr(block, "proj"), first_of(block, "q_stride", "query_stride")
    if list(stride or ()) != [2, 2] * pooled or (pooled and block.window_size % 2):
        raise Unsupported("it does not pool 2 x 2 tokens of an even window where it widens them")
    return pooled


def _turns(block: Any, like: Tensor) -> Tensor:
    """SAM 3's rotary tables. Versions of transformers differ in whether they are kept or computed."""
    tables = (
        block.rotary_emb(like, block.position_ids) if hasattr(block, "position_ids") else block.rotary_emb()
    )
    return torch.stack(tables).flatten(1, -2)


def _read_attention(block: Any, attn: Any) -> Layer:
    for name, what in (("rope", "rotary positions"), ("gate", "a gate")):
        if present(attn, name) is not None:
            raise Unsupported(f"its attention has {what}")
    if getattr(attn, "num_kv_groups", 1) != 1:
        raise Unsupported("its attention has fewer heads for keys than for queries")
    if present(attn, "qkv") is not None:
        inner, projections, out = attn, [attn.qkv], attn.proj
    elif hasattr(attn, "q_proj"):
        inner, projections, out = (
            attn,
            [attn.q_proj, attn.k_proj, attn.v_proj],
            first_of(attn, "o_proj", "out_proj", "proj"),
        )
    else:
        inner = first_of(attn, "attention")
        projections, out = [inner.query, inner.key, inner.value], attn.output.dense
    qkv, proj = read_linear(projections), read_linear([out], _layer_scale(block, 1))
    if present(attn, "q_bias") is not None:
        qkv = FloatLinear(qkv.weight, torch.cat([attn.q_bias, attn.k_bias, attn.v_bias]))
    heads = first_of(inner, "num_heads", "num_attention_heads")
    size, device = proj.in_features // heads, qkv.weight.device
    scale = float(getattr(inner, "scale", getattr(inner, "scaling", size**-0.5)))
    parts: dict[str, Any] = {name: read_optional(attn, name, device) for name in ("q_norm", "k_norm")}
    if not hasattr(block, "window_size"):
        return FusedAttention(qkv, proj, heads, scale, out_norm=read_optional(attn, "norm", device), **parts)
    if hasattr(block, "rotary_emb"):
        return FusedAttention(
            qkv, proj, heads, scale, window_size=block.window_size, turns=_turns(block, qkv.bias)
        )
    if hasattr(block, "dim_out"):
        return FusedAttention(
            qkv, proj, heads, scale, window_size=block.window_size, pooled=_is_pooled(block)
        )
    if getattr(attn, "use_rel_pos", True):
        tables = attn.rel_pos_h, attn.rel_pos_w
    else:
        tables = qkv.bias.new_zeros(1, size), qkv.bias.new_zeros(1, size)
    return FusedAttention(qkv, proj, heads, scale, tables=tables, window_size=block.window_size, **parts)


def read_block(block: Any) -> FusedBlock:
    """The block on fp32 layers of ours, on its device, going by its parts' names. Raises Unsupported."""
    device = next(block.parameters()).device
    fused = FusedBlock(
        read_norm(first_of(block, "norm1", "layer_norm1", "layernorm_before"), device),
        _read_attention(block, first_of(block, "attn", "attention", "self_attn")),
        read_norm(first_of(block, "norm2", "layer_norm2", "layernorm_after"), device),
        read_mlp(block, _layer_scale(block, 2)),
        read_linear([block.proj]) if hasattr(block, "dim_out") and _is_pooled(block) else None,
    )
    if hasattr(block, "window_size"):
        fused.window_size = block.window_size
    return fused.eval()
