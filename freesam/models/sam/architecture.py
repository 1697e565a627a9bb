"""A SAM's sizes, and segment-anything's model of those sizes.

Converted files record these fields, so their names and meanings are frozen with the format version.
"""

from dataclasses import dataclass
from typing import Any, Self

import torch
from segment_anything.modeling import ImageEncoderViT, MaskDecoder, PromptEncoder, Sam, TwoWayTransformer
from torch import nn

_PIXEL_STATISTICS = {"pixel_mean": (123.675, 116.28, 103.53), "pixel_std": (58.395, 57.12, 57.375)}


@dataclass
class Block:
    heads: int
    head_size: int
    mlp_width: int
    window: int  # 0 for global attention
    attention_scale: float
    norm_eps: float

    @classmethod
    def usual(cls, heads: int, head_size: int, mlp_width: int, window: int) -> Self:
        return cls(heads, head_size, mlp_width, window, head_size**-0.5, 1e-6)


@dataclass
class Decoder:
    depth: int
    heads: int
    mlp_width: int
    downsample_rate: int
    multimask_outputs: int
    iou_head_depth: int
    iou_head_width: int


@dataclass
class Architecture:
    family: str
    image_size: int
    image_channels: int
    image_format: str
    patch_size: int
    width: int
    blocks: list[Block]
    embedding_channels: int
    mask_input_channels: int
    decoder: Decoder
    mask_threshold: float


def build(shape: Architecture, device: str = "meta") -> Sam:
    """Its pixel mean and deviation, which no checkpoint has, are on the CPU."""
    size, channels, masks = shape.image_size, shape.embedding_channels, shape.decoder
    grid = size // shape.patch_size
    with torch.device(device):
        encoder = ImageEncoderViT(
            img_size=size,
            patch_size=shape.patch_size,
            in_chans=shape.image_channels,
            embed_dim=shape.width,
            depth=len(shape.blocks),
            num_heads=1,
            out_chans=channels,
            use_rel_pos=True,
        )
        for block, sizes in zip(encoder.blocks, shape.blocks, strict=True):
            _size_block(block, sizes, shape.width, grid)
        prompts = PromptEncoder(channels, (grid, grid), (size, size), shape.mask_input_channels)
        transformer = TwoWayTransformer(
            masks.depth,
            channels,
            masks.heads,
            masks.mlp_width,
            attention_downsample_rate=masks.downsample_rate,
        )
        decoder = MaskDecoder(
            transformer_dim=channels,
            transformer=transformer,
            num_multimask_outputs=masks.multimask_outputs,
            iou_head_depth=masks.iou_head_depth,
            iou_head_hidden_dim=masks.iou_head_width,
        )
    sam = Sam(encoder, prompts, decoder)
    for name, values in pixel_statistics(shape.image_channels).items():
        setattr(sam, name, values)
    sam.mask_threshold, sam.image_format = shape.mask_threshold, shape.image_format
    return sam.eval()


def _size_block(block: Any, sizes: Block, width: int, grid: int) -> None:
    """Pruning may leave each block its own heads, width of attention and width of MLP."""
    attn, mlp, inner = block.attn, block.mlp, sizes.heads * sizes.head_size
    block.window_size = sizes.window
    block.norm1.eps = block.norm2.eps = float(sizes.norm_eps)
    attn.num_heads, attn.scale = sizes.heads, float(sizes.attention_scale)
    attn.qkv, attn.proj = nn.Linear(width, 3 * inner), nn.Linear(inner, width)
    table = 2 * (sizes.window or grid) - 1, sizes.head_size
    attn.rel_pos_h, attn.rel_pos_w = (nn.Parameter(torch.zeros(table)) for _ in "hw")
    mlp.lin1, mlp.lin2 = nn.Linear(width, sizes.mlp_width), nn.Linear(sizes.mlp_width, width)


def pixel_statistics(channels: int) -> dict[str, torch.Tensor]:
    """SAM's mean and deviation: of RGB, averaged for grey, and otherwise zeros, which stand for unknown."""
    statistics = {}
    for name, rgb in _PIXEL_STATISTICS.items():
        values = {3: rgb, 1: [sum(rgb) / 3]}.get(channels, [0] * channels)
        statistics[name] = torch.tensor(values, dtype=torch.float32, device="cpu").view(-1, 1, 1)
    return statistics


def with_fp32_pixel_statistics(sam: Sam) -> Sam:
    """Correct a new Sam, which rounds its pixel mean and deviation to torch's default dtype."""
    for name, values in pixel_statistics(3).items():
        if (held := sam.get_buffer(name)).dtype != torch.float32:
            setattr(sam, name, values.to(held.device))
    return sam
