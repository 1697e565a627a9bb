"""A converted file's architecture record: from a model to the record, and back to an empty model."""

from dataclasses import asdict

import torch
from segment_anything.modeling import Sam

from freesam.checkpoints.converted import Record
from freesam.checkpoints.converted_io import blank_linear, require_same_modules, require_same_tensors
from freesam.errors import FreesamError, first_line
from freesam.layers.linear import swap_linears
from freesam.models.blocks.read import read_block
from freesam.models.sam.architecture import Architecture, Block, Decoder, build
from freesam.models.sam.modules import FusedImageEncoder, FusedSam


def blank_sam(architecture: Record, precision: str) -> Sam:
    """The model that a record describes, with its weights on the meta device."""
    try:
        shape = Architecture(**architecture)
        shape.blocks = [Block(**block) for block in architecture["blocks"]]
        shape.decoder = Decoder(**architecture["decoder"])
        stock = build(shape)
        blocks = [read_block(block) for block in stock.image_encoder.blocks]
        for block in blocks:
            swap_linears(block, lambda layer: blank_linear(layer, precision))
        stock.pixel_mean = stock.pixel_std = torch.empty(shape.image_channels, 1, 1)
    except (ArithmeticError, AssertionError, RuntimeError, TypeError, ValueError) as error:
        reason = first_line(error).rpartition("__init__() ")[2]
        raise FreesamError(f"the architecture is damaged or unknown: {reason}") from error
    sam: Sam = FusedSam(stock, FusedImageEncoder(stock.image_encoder, blocks, precision))
    sam.mask_threshold, sam.image_format = shape.mask_threshold, shape.image_format
    return sam.eval()


def architecture_of(model: Sam) -> Record:
    """The record. Raises unless loading it would rebuild exactly this model."""
    if type(model) not in (Sam, FusedSam):
        raise FreesamError(
            f"it is a {type(model).__module__}.{type(model).__name__}, and only segment-anything's Sam can "
            "be saved, from freesam.load or after freesam.optimize"
        )
    if not isinstance(model.image_encoder, FusedImageEncoder):
        raise FreesamError(
            "its encoder is not one that freesam.load gives, or that freesam.optimize has replaced as a whole"
        )
    try:
        architecture = asdict(_measure(model))
    except (AttributeError, IndexError, TypeError) as error:
        raise FreesamError(f"its parts are not segment-anything's: {first_line(error)}") from error
    blank = blank_sam(architecture, model.image_encoder.precision)
    require_same_modules(model, blank)
    require_same_tensors(model, blank)
    return architecture


def _measure(sam: Sam) -> Architecture:
    encoder, decoder = sam.image_encoder, sam.mask_decoder
    stem, transformer = encoder.patch_embed.proj, decoder.transformer
    blocks = [
        Block(
            heads=block.attn.num_heads,
            head_size=block.attn.rel_pos_h.shape[1],
            mlp_width=block.mlp.lin1.out_features,
            window=block.window_size,
            attention_scale=block.attn.scale,
            norm_eps=block.norm1.eps,
        )
        for block in encoder.blocks
    ]
    masks = Decoder(
        depth=transformer.depth,
        heads=transformer.num_heads,
        mlp_width=transformer.mlp_dim,
        downsample_rate=transformer.embedding_dim // transformer.final_attn_token_to_image.internal_dim,
        multimask_outputs=decoder.num_multimask_outputs,
        iou_head_depth=decoder.iou_prediction_head.num_layers,
        iou_head_width=decoder.iou_prediction_head.layers[0].out_features,
    )
    return Architecture(
        family="sam",
        image_size=encoder.img_size,
        image_channels=stem.in_channels,
        image_format=sam.image_format,
        patch_size=stem.kernel_size[0],
        width=stem.out_channels,
        blocks=blocks,
        embedding_channels=sam.prompt_encoder.embed_dim,
        mask_input_channels=sam.prompt_encoder.mask_downscaling[3].out_channels,
        decoder=masks,
        mask_threshold=float(sam.mask_threshold),
    )
