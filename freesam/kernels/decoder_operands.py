"""The values that pass between the mask decoder and its kernels. All tensors are fp32.

A batch of prompts is one tensor [B, T, 4]. For each of a prompt's T tokens it holds x and y, from 0 to 1
across the padded image, the token's kind, and what to add to its attention scores: 0, or -inf for a filler.
"""

from typing import NamedTuple

from torch import Tensor

from freesam.kernels.operands import Norm

# A kind is a row of the table of learned tokens. Kinds below UNPLACED also get their position's encoding.
UNLABELLED = -1  # the position's encoding alone
CORNER = 2  # a box's top left, and then its bottom right; 0 and 1 are points off and on the object
UNPLACED = 4  # "not a point"; then come the score's token, the masks' and SAM 2's presence token


class Affine(NamedTuple):
    """A linear layer, weight [N, K], or a transposed convolution, weight [K, N, 2, 2]."""

    weight: Tensor
    bias: Tensor


class Image(NamedTuple):
    """The image's side of the decoder."""

    tokens: Tensor  # [B, N, C], or [1, N, C] while all prompts share it
    positions: Tensor  # [N, C]


class Upscaling(NamedTuple):
    """Transposed convolution, norm, GELU, transposed convolution, GELU."""

    first: Affine
    norm: Norm
    second: Affine
    # SAM 2's features [1, 4 h, 4 w, C / 8] and [1, 2 h, 2 w, C / 4], each added to a convolution's output
    skips: tuple[Tensor, ...] = ()
