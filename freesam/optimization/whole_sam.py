"""Replacing an unmodified segment-anything encoder with the one that `load` returns."""

import copy
from typing import Any

import torch
from segment_anything.modeling import ImageEncoderViT, Sam
from torch import Tensor, nn

from freesam.models.blocks.parts import label
from freesam.models.sam.fork_encoder import ForkImageEncoder
from freesam.models.sam.modules import FusedImageEncoder, FusedSam
from freesam.optimization.known import is_customised
from freesam.optimization.saving import NotForPretrained

_TORCH_PARTS = ("Conv2d", "GELU", "LayerNorm", "Linear", "ModuleList", "Sequential")
_SAM_PARTS = ("Attention", "Block", "ImageEncoderViT", "LayerNorm2d", "MLPBlock", "PatchEmbed")
_PARTS = {*(f"torch.{name}" for name in _TORCH_PARTS), *(f"segment_anything.{name}" for name in _SAM_PARTS)}
_NECK = ["Conv2d", "LayerNorm2d"] * 2


class OptimizedImageEncoder(NotForPretrained, FusedImageEncoder):
    """Returns the dtype that it takes, as the stock encoder does."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x).to(x.dtype)


def _block_is_as_released(block: Any, grid: torch.Size) -> bool:
    attn, sides = block.attn, (block.window_size,) * 2 if block.window_size else grid
    return (
        attn.use_rel_pos
        and [len(attn.rel_pos_h), len(attn.rel_pos_w)] == [2 * side - 1 for side in sides]
        and getattr(block.mlp.act, "approximate", None) == "none"
        and all(getattr(norm, "bias", None) is not None for norm in (block.norm1, block.norm2))
        and all(type(part) is nn.Linear for part in (attn.qkv, attn.proj, block.mlp.lin1, block.mlp.lin2))
    )


def is_as_released(encoder: Any) -> bool:
    """Whether this is segment-anything's encoder with only its sizes chosen by the user."""
    if type(encoder) is not ImageEncoderViT or encoder.pos_embed is None:
        return False
    for part in encoder.modules():
        if label(type(part)) not in _PARTS or is_customised(part, own_hooks=part is not encoder):
            return False
    stem, grid = encoder.patch_embed.proj, encoder.pos_embed.shape[1:3]
    return (
        stem.stride == stem.kernel_size
        and not any(stem.padding)
        and all(side * step == encoder.img_size for side, step in zip(grid, stem.stride, strict=True))
        and [type(part).__name__ for part in encoder.neck] == _NECK
        and all(convolution.bias is None for convolution in encoder.neck[::2])
        and all(_block_is_as_released(block, grid) for block in encoder.blocks)
    )


def expendable(encoder: ImageEncoderViT) -> ImageEncoderViT:
    """New modules over the same weights, for a conversion to consume."""
    shared = (*encoder.parameters(), encoder._forward_hooks, encoder._forward_pre_hooks)
    return copy.deepcopy(encoder, {id(thing): thing for thing in shared})


def become(encoder: Any, fused: FusedImageEncoder) -> None:
    """Turn the user's own object into the fused encoder: `optimize` works in place, and the encoder may
    be the root, with no parent to swap it in. Only a change of class can do that."""
    if not isinstance(encoder, ForkImageEncoder):
        encoder.__class__ = OptimizedImageEncoder
    encoder.cache, encoder.precision, encoder.pos_embed = {}, fused.precision, fused.pos_embed
    encoder._built_for = fused._built_for
    encoder._modules.update(fused._modules)


def protect_decoders(model: nn.Module) -> None:
    """Keep `.half()` from the fp32 decoder of each Sam whose encoder was fused, as `load` does. The
    user's own object has to change, so this too is a change of class."""
    sams: list[Any] = [module for module in model.modules() if type(module) is Sam]
    for sam in sams:
        in_fp32 = all(parameter.dtype == torch.float32 for parameter in sam.mask_decoder.parameters())
        if in_fp32 and isinstance(sam.image_encoder, OptimizedImageEncoder):
            sam.__class__, sam.cache = FusedSam, {}
