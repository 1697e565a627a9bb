"""The values that pass between SAM 2's memory attention and its kernels."""

from typing import NamedTuple

from torch import Tensor

GROUP = 128
"""How many consecutive int8 queries or keys share a scale, which is then one number per tile of scores."""

POINTER_TOKENS = 4  # that one object pointer is cut into
ROTARY_BASE = 10_000.0


class Tokens(NamedTuple):
    """The queries or keys of one attention head."""

    values: Tensor  # [B, T, D], floating point or int8
    scales: Tensor | None = None  # fp32 [B, ceil(T / GROUP)], for int8


class Bank(NamedTuple):
    """What each object's T memory tokens are: whole frames, then pointers, then unused room."""

    ends: Tensor  # int32 [B, 2]: where the frames' tokens end, and where the pointers' do
    positions: Tensor  # fp32 [tokens of a frame, K]
    ages: Tensor  # fp32 [B, R, K]: the temporal encoding of each frame, then of each pointer
