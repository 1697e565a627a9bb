"""The mask decoder's steps. Their time is in fp32 products, so the twins are as fast as a CPU allows."""

from freesam.kernels.reference.decoder import (
    attend_among_tokens,
    attend_to_image,
    attend_to_tokens,
    embed,
    project,
    upscale,
)

__all__ = ["attend_among_tokens", "attend_to_image", "attend_to_tokens", "embed", "project", "upscale"]
