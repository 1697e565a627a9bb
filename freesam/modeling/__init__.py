"""`segment_anything.modeling` under freesam's name. The classes are segment-anything's own."""

from freesam.stock import ImageEncoderViT, MaskDecoder, PromptEncoder, Sam, TwoWayTransformer

# isort: split
# Only after freesam.stock, which imports segment-anything without torchvision.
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
