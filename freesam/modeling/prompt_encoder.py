"""The names of `segment_anything.modeling.prompt_encoder`."""

from segment_anything.modeling.prompt_encoder import LayerNorm2d, PositionEmbeddingRandom, PromptEncoder

__all__ = ["LayerNorm2d", "PositionEmbeddingRandom", "PromptEncoder"]
