"""Reading another library's transformer block into a FusedBlock. The original is never changed."""

from typing import Any

import torch
from torch import Tensor, nn

from freesam.layers.base import Layer
from freesam.layers.block import FusedBlock
from freesam.layers.vit_attention import FusedAttention, FusedGridAttention
from freesam.models.vit.backbones import label
from freesam.models.vit.parts import (
    Unsupported,
    first_of,
    present,
    read_linear,
    read_mlp,
    read_norm,
    read_optional,
)

# Each class of block that is known, with the classes of attention that it may hold. Not their subclasses,
# which may compute anything.
_BLOCKS = {
    "segment_anything.Block": ("Attention",),
    "segment_anything_hq.Block": ("Attention",),
    "timm.Block": ("Attention",),
    "transformers.Dinov2Layer": ("Dinov2Attention", "Dinov2SdpaAttention"),
    "transformers.Dinov2WithRegistersLayer": (
        "Dinov2WithRegistersAttention",
        "Dinov2WithRegistersSdpaAttention",
    ),
    "transformers.SamVisionLayer": ("SamVisionAttention", "SamVisionSdpaAttention"),
    "transformers.ViTLayer": ("ViTAttention", "ViTSdpaAttention"),
}


def is_customised(module: nn.Module, *, own_hooks: bool = True) -> bool:
    """Whether the user has hooked or patched this module, which a swap would undo without a word."""
    # Some versions of transformers put the module's own method back as an attribute after recording it.
    patched = vars(module).get("forward")
    if patched is not None and getattr(patched, "__func__", None) is not type(module).forward:
        return True
    hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values()) if own_hooks else ()
    return any(getattr(hook, "__module__", None) != "transformers.utils.output_capturing" for hook in hooks)


def has_dropout(block: nn.Module) -> bool:
    """Whether the block computes something else in training mode."""
    names = ("p", "drop_prob", "dropout", "dropout_prob", "attention_dropout")
    rates = (getattr(part, name, 0) for part in block.modules() for name in names)
    return any(isinstance(rate, float) and rate > 0 for rate in rates)


def _layer_scale(block: Any, index: int) -> Tensor | None:
    scale = present(block, f"ls{index}") or present(block, f"layer_scale{index}")
    return None if scale is None else first_of(scale, "gamma", "lambda1")


def _read_attention(block: Any, attn: Any, dtype: torch.dtype) -> Layer:
    for name, what in (("rope", "rotary positions"), ("gate", "a gate")):
        if present(attn, name) is not None:
            raise Unsupported(f"its attention has {what}")
    if hasattr(attn, "qkv"):
        inner, projections, out = attn, [attn.qkv], attn.proj
    elif hasattr(attn, "q_proj"):
        inner, projections, out = attn, [attn.q_proj, attn.k_proj, attn.v_proj], attn.o_proj
    else:
        inner = first_of(attn, "attention")
        projections, out = [inner.query, inner.key, inner.value], attn.output.dense
    qkv, proj = read_linear(projections, dtype), read_linear([out], dtype, _layer_scale(block, 1))
    heads = first_of(inner, "num_heads", "num_attention_heads")
    size = proj.in_features // heads
    scale = float(getattr(inner, "scale", getattr(inner, "scaling", size**-0.5)))
    norms = read_optional(attn, "q_norm"), read_optional(attn, "k_norm")
    if not hasattr(block, "window_size"):
        return FusedAttention(qkv, proj, heads, scale, *norms, read_optional(attn, "norm"))
    if attn.use_rel_pos:
        tables = attn.rel_pos_h, attn.rel_pos_w
    else:
        tables = qkv.bias.new_zeros(1, size), qkv.bias.new_zeros(1, size)
    return FusedGridAttention(qkv, proj, tables, scale, block.window_size, *norms)


def read_block(block: Any, dtype: torch.dtype) -> FusedBlock:
    """The block on floating-point layers of ours, on its device. Raises Unsupported."""
    kind = label(type(block))
    if isinstance(block, Layer):
        raise Unsupported("it is optimized already")
    if kind not in _BLOCKS:
        raise Unsupported(f"it is a {kind}, which freesam does not know")
    attn = first_of(block, "attn", "attention")
    if label(type(attn)) not in (f"{kind.partition('.')[0]}.{name}" for name in _BLOCKS[kind]):
        raise Unsupported(f"its attention is a {label(type(attn))}, which freesam does not know")
    for name, part in block.named_modules():
        if is_customised(part, own_hooks=part is not block):
            raise Unsupported(f"a hook or a patched forward on {name or 'the block'} would be lost")
    norm1 = read_norm(first_of(block, "norm1", "layer_norm1", "layernorm_before"))
    norm2 = read_norm(first_of(block, "norm2", "layer_norm2", "layernorm_after"))
    attention, mlp = _read_attention(block, attn, dtype), read_mlp(block, dtype, _layer_scale(block, 2))
    return FusedBlock(norm1, attention, norm2, mlp).to(next(block.parameters()).device).eval()
