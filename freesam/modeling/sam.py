"""The names of `segment_anything.modeling.sam`."""

from segment_anything.modeling.sam import ImageEncoderViT, MaskDecoder, PromptEncoder, Sam

__all__ = ["ImageEncoderViT", "MaskDecoder", "PromptEncoder", "Sam"]
