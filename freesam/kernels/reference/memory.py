"""SAM 2's memory attention, which has one wide head, and the steps that only its memory encoder has."""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from freesam.kernels.memory_operands import GROUP, POINTER_TOKENS, ROTARY_BASE, Bank, Tokens
from freesam.kernels.operands import Norm
from freesam.kernels.reference.attention import attention
from freesam.kernels.reference.norm import conv_norm


@functools.cache
def frequencies(count: int, device: torch.device) -> Tensor:
    """The rotary encoding's radians per token, for each pair of channels of one axis."""
    with torch.inference_mode(False):
        return (ROTARY_BASE ** (torch.arange(count, dtype=torch.float32, device="cpu") / -count)).to(device)


def _placed(x: Tensor, bank: Bank, index: int) -> tuple[Tensor, int]:
    """One object's tokens with their positions and ages, and how many of them are frames'."""
    (in_frames, length), per_frame = bank.ends[index].tolist(), len(bank.positions)
    frames, pointers = in_frames // per_frame, (length - in_frames) // POINTER_TOKENS
    of_frames = (bank.positions + bank.ages[index, :frames, None]).flatten(0, 1)
    of_pointers = bank.ages[index, frames : frames + pointers].repeat_interleave(POINTER_TOKENS, 0)
    return x[:length] + torch.cat([of_frames, of_pointers]), in_frames


def rotary_linear(
    x: Tensor, weight: Tensor, bias: Tensor, side: int, bank: Bank | None = None, *, rounded: bool = False
) -> list[Tokens]:
    """x [B, T, K] through each of the layers weight [L, D, K] and bias [L, D], with the rotary encoding.

    The tokens lie on a grid of side x side, or on several in a row. The first two quarters of D are the two
    halves of the pairs that turn with X, and the other two turn with Y.
    bank: first adds the positions and ages. Pointers do not turn, and the unused room is left undefined.
    rounded: allows a backend to give int8.
    """
    out = x.new_zeros((len(weight), *x.shape[:2], weight.shape[1]))
    line = torch.arange(side, device=x.device)[:, None] * frequencies(weight.shape[1] // 4, x.device)
    angles = torch.stack(torch.broadcast_tensors(line[None], line[:, None]), 2).flatten(0, 1)
    cos, sin = angles.cos(), angles.sin()
    for index, rows in enumerate(x):
        rows, turning = (rows, len(rows)) if bank is None else _placed(rows, bank, index)
        for layer, y in enumerate(
            F.linear(rows.float(), w.float(), b) for w, b in zip(weight, bias, strict=True)
        ):
            pairs = y[:turning].view(-1, side * side, 2, 2, angles.shape[2])
            first, second = pairs.unbind(3)
            pairs.copy_(torch.stack([first * cos - second * sin, first * sin + second * cos], 3))
            out[layer, index, : len(y)] = y
    return [Tokens(values) for values in out]


def dequantized(tokens: Tokens) -> Tensor:
    values, scales = tokens
    if scales is None:
        return values
    return values * scales.repeat_interleave(GROUP, 1)[:, : values.shape[1], None]


def _attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return attention(q, k, v, q.shape[3] ** -0.5)[0]


def memory_attention(
    q: Tokens,
    k: Tokens,
    v: Tensor,
    bank: Bank | None = None,
    residual: Tensor | None = None,
    attend: Callable[[Tensor, Tensor, Tensor], Tensor] = _attend,
) -> Tensor:
    """Attention of q [B or 1, N, D] on k [B, T, D] and v [B, T, E], plus `residual`: [B, N, E] in v's dtype.

    With a bank, its unused room is ignored. No object's result depends on the others, or on T.
    """
    lengths = [v.shape[1]] * len(v) if bank is None else bank.ends[:, 1].tolist()
    each = zip(dequantized(q).expand(len(v), -1, -1), dequantized(k), v, lengths, strict=True)
    mixed = torch.cat([attend(*(x[None, None] for x in (q, k[:n], v[:n])))[0] for q, k, v, n in each])
    return (mixed if residual is None else mixed + residual).to(v.dtype)


def mask_stem(
    logits: Tensor, side: int, weight: Tensor, bias: Tensor, norm: Norm, *, binary: bool = False
) -> Tensor:
    """The memory encoder's first step, from fp32 logits [B, h, h] to [B, side / 2, side / 2, O].

    They are enlarged to `side`, and mapped to -10 to 10 by a sigmoid, or by a threshold if `binary`. Then
    comes `conv_norm` by weight [O, 3, 3, 1], whose dtype the result has, with a stride of 2 and GELU.
    """
    large = F.interpolate(logits[:, None], (side, side), mode="bilinear").permute(0, 2, 3, 1)
    mask = 20 * (large > 0 if binary else large.sigmoid()).float() - 10
    return conv_norm(mask, weight, norm, bias=bias, stride=2, gelu=True).to(weight.dtype)


def depthwise(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """A same-size convolution of each channel of x [B, H, W, 64 n] by fp32 weight [k, k, 64 n]."""
    filters = weight.permute(2, 0, 1)[:, None]
    y = F.conv2d(x.permute(0, 3, 1, 2).float(), filters, bias, padding=len(weight) // 2, groups=len(bias))
    return y.permute(0, 2, 3, 1).to(x.dtype).contiguous()
