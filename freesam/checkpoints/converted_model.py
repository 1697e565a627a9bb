"""The architecture record of a converted file: from a model to the record, and back to an empty model.

What a record means is frozen with the format version, so nothing here is guessed from shapes or shared
with the readers of other people's layouts.
"""

from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import nn

from freesam.checkpoints.converted import Record
from freesam.errors import FreesamError, first_line
from freesam.kernels.operands import Smoothing, padded_width
from freesam.layers.attention import FusedRelAttention
from freesam.layers.block import FusedBlock
from freesam.layers.linear import FloatLinear, Int8Linear, Linear
from freesam.layers.mlp import FusedMlp
from freesam.models.sam import WEIGHT_DTYPES, FusedImageEncoder, FusedSam
from freesam.models.sam_ends import FusedNeck, FusedPatchEmbed
from freesam.stock import LayerNorm2d, MaskDecoder, PromptEncoder, Sam, TwoWayTransformer


@dataclass
class _Block:
    heads: int
    head_size: int
    mlp_width: int
    window: int
    attention_scale: float
    norm_eps: float


@dataclass
class _Decoder:
    depth: int
    heads: int
    mlp_width: int
    downsample_rate: int
    multimask_outputs: int
    iou_head_depth: int
    iou_head_width: int


@dataclass
class _Architecture:
    family: str
    image_size: int
    image_channels: int
    image_format: str
    patch_size: int
    width: int
    blocks: list[Record]
    embedding_channels: int
    mask_input_channels: int
    decoder: Record
    mask_threshold: float


def architecture_of(sam: Sam) -> Record:
    encoder, decoder = sam.image_encoder, sam.mask_decoder
    stem, transformer = encoder.patch_embed.proj, decoder.transformer
    blocks = [
        _Block(
            heads=block.attn.num_heads,
            head_size=block.attn.rel_pos_h.shape[1],
            mlp_width=block.mlp.lin1.out_features,
            window=block.window_size,
            attention_scale=block.attn.scale,
            norm_eps=block.norm1.eps,
        )
        for block in encoder.blocks
    ]
    masks = _Decoder(
        depth=transformer.depth,
        heads=transformer.num_heads,
        mlp_width=transformer.mlp_dim,
        downsample_rate=transformer.embedding_dim // transformer.final_attn_token_to_image.internal_dim,
        multimask_outputs=decoder.num_multimask_outputs,
        iou_head_depth=decoder.iou_prediction_head.num_layers,
        iou_head_width=decoder.iou_prediction_head.layers[0].out_features,
    )
    whole = _Architecture(
        family="sam",
        image_size=encoder.img_size,
        image_channels=stem.in_channels,
        image_format=sam.image_format,
        patch_size=stem.kernel_size[0],
        width=stem.out_channels,
        blocks=[asdict(block) for block in blocks],
        embedding_channels=sam.prompt_encoder.embed_dim,
        mask_input_channels=sam.prompt_encoder.mask_downscaling[3].out_channels,
        decoder=asdict(masks),
        mask_threshold=float(sam.mask_threshold),
    )
    return asdict(whole)


def recipes_of(sam: Sam) -> Record:
    """How each linear layer of the encoder's blocks computes, by its name."""
    recipes: Record = {}
    for name, layer in sam.named_modules():
        if isinstance(layer, Int8Linear):
            recipes[name] = {
                "weights": "int8",
                "rotation": "regular_hadamard_64",
                "weight_scales": "per_output_channel",
                "activation_scales": "per_token_and_group" if name.endswith(".lin2") else "per_token",
                "kept_columns": [],
            }
        elif isinstance(layer, FloatLinear):
            recipes[name] = {"weights": sam.image_encoder.precision}
    return recipes


def blank_sam(record: Record, precision: str) -> Sam:
    """The model that `record` describes, with every tensor on the meta device."""
    if precision not in WEIGHT_DTYPES:
        raise FreesamError(f"unknown precision {precision!r} in the file: a newer freesam may read it")
    if (family := record.get("family")) != "sam":
        raise FreesamError(f"unknown model family {family!r} in the file: a newer freesam may read it")
    try:
        with torch.device("meta"):
            return _sam(_Architecture(**record), precision)
    except (ArithmeticError, AssertionError, RuntimeError, TypeError, ValueError) as error:
        reason = first_line(error).rpartition("__init__() ")[2]
        raise FreesamError(f"the architecture is damaged or unknown: {reason}") from error


def _sam(shape: _Architecture, precision: str) -> Sam:
    size, width, channels = shape.image_size, shape.width, shape.embedding_channels
    grid, masks = size // shape.patch_size, _Decoder(**shape.decoder)
    encoder = FusedImageEncoder(
        size,
        FusedPatchEmbed(nn.Conv2d(shape.image_channels, width, shape.patch_size, stride=shape.patch_size)),
        torch.empty(1, grid, grid, width),
        [_block(_Block(**block), width, grid, precision) for block in shape.blocks],
        FusedNeck(
            nn.Conv2d(width, channels, 1, bias=False),
            LayerNorm2d(channels),
            nn.Conv2d(channels, channels, 3, padding=1, bias=False),
            LayerNorm2d(channels),
        ),
        precision,
    )
    # These two are small, and drawing their random weights on the meta device imports torch's compiler.
    with torch.device("cpu"), torch.random.fork_rng(devices=[]):
        prompts = PromptEncoder(channels, (grid, grid), (size, size), shape.mask_input_channels)
        decoder = MaskDecoder(
            transformer_dim=channels,
            transformer=TwoWayTransformer(
                masks.depth,
                channels,
                masks.heads,
                masks.mlp_width,
                attention_downsample_rate=masks.downsample_rate,
            ),
            num_multimask_outputs=masks.multimask_outputs,
            iou_head_depth=masks.iou_head_depth,
            iou_head_hidden_dim=masks.iou_head_width,
        )
    pixels = [0.0] * shape.image_channels
    sam: Sam = FusedSam(Sam(encoder, prompts.to("meta"), decoder.to("meta"), pixels, pixels), encoder)
    sam.mask_threshold, sam.image_format = shape.mask_threshold, shape.image_format
    return sam.eval()


def _block(shape: _Block, width: int, grid: int, precision: str) -> FusedBlock:
    inner = shape.heads * shape.head_size
    high, wide = (torch.empty(2 * (shape.window or grid) - 1, shape.head_size) for _ in range(2))
    qkv, proj = _linear(width, 3 * inner, precision), _linear(inner, width, precision)
    block: Any = FusedBlock(
        nn.LayerNorm(width, float(shape.norm_eps)),
        FusedRelAttention(qkv, proj, high, wide, float(shape.attention_scale)),
        nn.LayerNorm(width, float(shape.norm_eps)),
        FusedMlp(_linear(width, shape.mlp_width, precision), _linear(shape.mlp_width, width, precision)),
    )
    block.window_size = shape.window
    return block


def _linear(inputs: int, outputs: int, precision: str) -> Linear:
    dtype = WEIGHT_DTYPES[precision]
    if precision != "int8":
        return FloatLinear(torch.empty(outputs, inputs, dtype=dtype), torch.empty(outputs), dtype)
    scales, shift, bias = (torch.empty(outputs, dtype=torch.float32) for _ in range(3))
    smoothing = Smoothing(*(torch.empty(inputs, dtype=torch.float32) for _ in range(2)))
    return Int8Linear(torch.empty(outputs, padded_width(inputs), dtype=dtype), scales, smoothing, shift, bias)
