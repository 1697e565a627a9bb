"""`segment_anything.modeling` under freesam's name. The classes are segment-anything's own."""

from segment_anything.modeling import ImageEncoderViT, MaskDecoder, PromptEncoder, Sam, TwoWayTransformer

from freesam.modeling import common, image_encoder, mask_decoder, prompt_encoder, sam, transformer

__all__ = [
    "ImageEncoderViT",
    "MaskDecoder",
    "PromptEncoder",
    "Sam",
    "TwoWayTransformer",
    "common",
    "image_encoder",
    "mask_decoder",
    "prompt_encoder",
    "sam",
    "transformer",
]
