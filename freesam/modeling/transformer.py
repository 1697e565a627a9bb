"""The names of `segment_anything.modeling.transformer`."""

from segment_anything.modeling.transformer import Attention, MLPBlock, TwoWayAttentionBlock, TwoWayTransformer

__all__ = ["Attention", "MLPBlock", "TwoWayAttentionBlock", "TwoWayTransformer"]
