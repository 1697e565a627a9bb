"""The names of `segment_anything.modeling.mask_decoder`."""

from segment_anything.modeling.mask_decoder import MLP, LayerNorm2d, MaskDecoder

__all__ = ["MLP", "LayerNorm2d", "MaskDecoder"]
