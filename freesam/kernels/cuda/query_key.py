"""Norms and rotary positions on q and k, in the matmul's epilogue."""

import triton
import triton.language as tl
from torch import Tensor

from freesam.kernels.operands import Norm

HEAD = 64
"""The only head size that an epilogue takes: every tile must hold whole heads."""


def norm_arguments(norm: Norm | None) -> tuple[Tensor | float, ...]:
    """For a kernel: epsilon, the weight and any bias, or nothing."""
    if norm is None:
        return ()
    return float(norm.eps), *(part.contiguous() for part in norm[:2] if part is not None)


@triton.jit
def _pairs(head: tl.tensor, HALVES: tl.constexpr) -> tl.tuple:
    if HALVES:
        both = tl.permute(tl.reshape(head, (head.shape[0], 2, 32)), (0, 2, 1))
    else:
        both = tl.reshape(head, (head.shape[0], 32, 2))
    return tl.split(both)


@triton.jit
def adjusted(
    head: tl.tensor, rows: tl.tensor, third: tl.tensor, norm: tl.tuple, angles: tl.tuple, HALVES: tl.constexpr
) -> tl.tensor:
    """One head [rows, 64] of q, k or v, as `third` is 0, 1 or 2.

    norm: from `norm_arguments`. angles: the table and its length, or nothing.
    """
    channel = tl.arange(0, 64)[None, :]
    if third < 2:
        if len(norm) > 0:
            if len(norm) == 3:
                head -= tl.sum(head, 1)[:, None] / 64
            head *= tl.rsqrt(tl.sum(head * head, 1) / 64 + norm[0])[:, None]
            head *= tl.load(norm[1] + 64 * third + channel)
            if len(norm) == 3:
                head += tl.load(norm[2] + 64 * third + channel)
        if len(angles) > 0:
            first, second = _pairs(head, HALVES)
            cos, sin = _pairs(tl.load(angles[0] + (rows % angles[1])[:, None] * 64 + channel), HALVES)
            both = tl.join(first * cos - second * sin, second * cos + first * sin)
            head = tl.reshape(tl.permute(both, (0, 2, 1)) if HALVES else both, head.shape)
    return head
