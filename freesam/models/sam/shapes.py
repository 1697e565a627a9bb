"""A checkpoint's architecture, from the shapes of its tensors (under segment-anything's names) alone."""

import torch

from freesam.checkpoints.tensors import Tensors
from freesam.errors import FreesamError
from freesam.layers.attention import stretched
from freesam.models.sam.architecture import Architecture, Block, Decoder

_DECODER_HEADS = 8  # no shape reveals it; every published SAM has the same
_RELEASED_WINDOW = 14


def architecture_in(tensors: Tensors) -> Architecture:
    _, grid, _, width = _shape(tensors, "image_encoder.pos_embed", 4)
    _, image_channels, _, patch = _shape(tensors, "image_encoder.patch_embed.proj.weight", 4)
    blocks = [_block(tensors, f"image_encoder.blocks.{i}", grid) for i in range(encoder_size(tensors)[1])]
    window = next((block.window for block in blocks if block.window), 0)
    for block in blocks:  # a table of yet another size is then refused
        block.window = block.window and window
    channels = _shape(tensors, "image_encoder.neck.0.weight", 4)[0]
    mask_channels = _shape(tensors, "prompt_encoder.mask_downscaling.3.weight", 4)[0]
    if channels % (2 * _DECODER_HEADS):  # cross-attention runs at half the width
        raise FreesamError(f"a decoder of {channels} channels cannot have SAM's {_DECODER_HEADS} heads")
    decoder = Decoder(
        depth=_count(tensors, "mask_decoder.transformer.layers."),
        heads=_DECODER_HEADS,
        mlp_width=_shape(tensors, "mask_decoder.transformer.layers.0.mlp.lin1.weight", 2)[0],
        downsample_rate=2,
        multimask_outputs=_shape(tensors, "mask_decoder.mask_tokens.weight", 2)[0] - 1,
        iou_head_depth=_count(tensors, "mask_decoder.iou_prediction_head.layers."),
        iou_head_width=_shape(tensors, "mask_decoder.iou_prediction_head.layers.0.weight", 2)[0],
    )
    return Architecture(
        family="sam",
        image_size=grid * patch,
        image_channels=image_channels,
        image_format="RGB",
        patch_size=patch,
        width=width,
        blocks=blocks,
        embedding_channels=channels,
        mask_input_channels=mask_channels,
        decoder=decoder,
        mask_threshold=0.0,
    )


def encoder_size(tensors: Tensors) -> tuple[int, int]:
    """The encoder's width, and its number of blocks."""
    return _shape(tensors, "image_encoder.pos_embed", 4)[3], max(_count(tensors, "image_encoder.blocks."), 1)


def fit_positions(tensors: Tensors) -> Tensors:
    """Interpolate global blocks' position tables that were saved for another resolution."""
    grid = _shape(tensors, "image_encoder.pos_embed", 4)[1]
    spans = {
        name: (len(table) + 1) // 2
        for name, table in tensors.items()
        if name.endswith((".rel_pos_h", ".rel_pos_w")) and table.ndim == 2 and table.numel()
    }
    sizes = set(spans.values())
    # No shape says which blocks are global. They have the longer of two tables, or one too long for a window.
    stale = {span for span in sizes if span >= 2 * grid and span != _RELEASED_WINDOW}
    if len(sizes) == 2 and grid not in sizes:
        stale = {max(sizes)}
    return tensors | {name: stretched(tensors[name], grid) for name, span in spans.items() if span in stale}


def _block(tensors: Tensors, name: str, grid: int) -> Block:
    positions, head_size = _shape(tensors, f"{name}.attn.rel_pos_h", 2)
    inner = _shape(tensors, f"{name}.attn.proj.weight", 2)[1]
    hidden = _shape(tensors, f"{name}.mlp.lin1.weight", 2)[0]
    if inner % head_size:
        raise FreesamError(f"heads of {head_size} channels do not divide the {inner} of {name}.attn")
    span = (positions + 1) // 2  # a block that attends over n x n tokens has 2n - 1 relative positions
    return Block.usual(inner // head_size, head_size, hidden, 0 if span == grid else span)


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
