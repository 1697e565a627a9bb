"""Building the Sam that a set of tensors belongs to, from their shapes alone."""

from functools import partial
from typing import Any

import torch
from torch import nn

from freesam.checkpoints.tensors import Tensors
from freesam.errors import FreesamError
from freesam.stock import (
    ImageEncoderViT,
    MaskDecoder,
    PromptEncoder,
    Sam,
    TwoWayTransformer,
    with_fp32_pixel_statistics,
)

# No shape reveals these two; every published SAM has the same.
_DECODER_HEADS = 8
_ENCODER_NORM_EPS = 1e-6


def empty_sam(tensors: Tensors) -> Sam:
    """A Sam that fits `tensors` (segment-anything's names), with its weights on the meta device."""
    with torch.device("meta"):
        encoder = _encoder(tensors)
        size, grid = encoder.img_size, encoder.pos_embed.shape[1]
        channels = encoder.neck[0].out_channels
        mask_channels = _shape(tensors, "prompt_encoder.mask_downscaling.3.weight", 4)[0]
        prompt_encoder = PromptEncoder(channels, (grid, grid), (size, size), mask_channels)
        decoder = _decoder(tensors, channels)
    # Outside the meta device: Sam makes its pixel mean and deviation itself, and no checkpoint has them.
    return with_fp32_pixel_statistics(Sam(encoder, prompt_encoder, decoder))


def encoder_size(tensors: Tensors) -> tuple[int, int]:
    """The encoder's width, and its number of blocks."""
    return _shape(tensors, "image_encoder.pos_embed", 4)[3], max(_count(tensors, "image_encoder.blocks."), 1)


def _encoder(tensors: Tensors) -> ImageEncoderViT:
    _, grid, _, width = _shape(tensors, "image_encoder.pos_embed", 4)
    patch = _shape(tensors, "image_encoder.patch_embed.proj.weight", 4)[-1]
    # A block that attends over n x n tokens has 2n - 1 relative positions.
    spans = [
        (_shape(tensors, f"image_encoder.blocks.{i}.attn.rel_pos_h", 2)[0] + 1) // 2
        for i in range(encoder_size(tensors)[1])
    ]
    encoder = ImageEncoderViT(
        img_size=grid * patch,
        patch_size=patch,
        embed_dim=width,
        depth=len(spans),
        num_heads=1,
        out_chans=_shape(tensors, "image_encoder.neck.0.weight", 4)[0],
        norm_layer=partial(nn.LayerNorm, eps=_ENCODER_NORM_EPS),
        use_rel_pos=True,
        window_size=next((span for span in spans if span != grid), 0),
        global_attn_indexes=tuple(i for i, span in enumerate(spans) if span == grid),
    )
    for i, block in enumerate(encoder.blocks):
        _size_block(block, tensors, f"image_encoder.blocks.{i}", width)
    return encoder


def _size_block(block: Any, tensors: Tensors, name: str, width: int) -> None:
    """Pruning may leave each block its own heads, width of attention and width of MLP."""
    head_size = _shape(tensors, f"{name}.attn.rel_pos_h", 2)[1]
    inner = _shape(tensors, f"{name}.attn.proj.weight", 2)[1]
    hidden = _shape(tensors, f"{name}.mlp.lin1.weight", 2)[0]
    if inner % head_size:
        raise FreesamError(f"heads of {head_size} channels do not divide the {inner} of {name}.attn")
    attn, mlp = block.attn, block.mlp
    attn.num_heads, attn.scale = inner // head_size, head_size**-0.5
    attn.qkv, attn.proj = nn.Linear(width, 3 * inner), nn.Linear(inner, width)
    attn.rel_pos_h, attn.rel_pos_w = (nn.Parameter(torch.empty(len(attn.rel_pos_h), head_size)) for _ in "hw")
    mlp.lin1, mlp.lin2 = nn.Linear(width, hidden), nn.Linear(hidden, width)


def _decoder(tensors: Tensors, channels: int) -> MaskDecoder:
    if channels % (2 * _DECODER_HEADS):  # cross-attention runs at half the width
        raise FreesamError(f"a decoder of {channels} channels cannot have SAM's {_DECODER_HEADS} heads")
    transformer = TwoWayTransformer(
        depth=_count(tensors, "mask_decoder.transformer.layers."),
        embedding_dim=channels,
        num_heads=_DECODER_HEADS,
        mlp_dim=_shape(tensors, "mask_decoder.transformer.layers.0.mlp.lin1.weight", 2)[0],
    )
    return MaskDecoder(
        transformer_dim=channels,
        transformer=transformer,
        num_multimask_outputs=_shape(tensors, "mask_decoder.mask_tokens.weight", 2)[0] - 1,
        iou_head_depth=_count(tensors, "mask_decoder.iou_prediction_head.layers."),
        iou_head_hidden_dim=_shape(tensors, "mask_decoder.iou_prediction_head.layers.0.weight", 2)[0],
    )


def _shape(tensors: Tensors, name: str, ndim: int) -> torch.Size:
    if name not in tensors:
        raise FreesamError(f"not a complete SAM with a ViT encoder: {name} is missing")
    shape = tensors[name].shape
    if len(shape) != ndim or 0 in shape:
        raise FreesamError(f"{name} has the impossible shape {list(shape)}")
    return shape


def _count(tensors: Tensors, prefix: str) -> int:
    """The length of the module list whose tensors' names begin with `prefix`."""
    return len({name.removeprefix(prefix).split(".")[0] for name in tensors if name.startswith(prefix)})
