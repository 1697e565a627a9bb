"""The mask decoder in Triton, as true as fp32. Each function's contract is its twin's in `reference.decoder`.

A prompt's results do not depend on the batch: no tile or order of sums changes with its size. The width and
the number of heads are powers of two, and so is T, from 8 to 64.
"""

from freesam.kernels.cuda.decoder.cross import attend_to_image, attend_to_tokens
from freesam.kernels.cuda.decoder.tokens import attend_among_tokens, embed, project
from freesam.kernels.cuda.decoder.upscaling import upscale

__all__ = ["attend_among_tokens", "attend_to_image", "attend_to_tokens", "embed", "project", "upscale"]
