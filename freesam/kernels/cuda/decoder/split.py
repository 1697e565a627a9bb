"""fp32 matmuls on the fp16 tensor cores.

A value is split into its nearest fp16 and the fp16 nearest to the rest, which together keep 22 bits. A
ROUNDED one is only the first part. Values must be within fp16's range, as normalised ones are.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def split(x: tl.tensor, ROUNDED: tl.constexpr = False) -> tl.tuple:
    parts: tl.tuple = (x.to(tl.float16),)
    if not ROUNDED:
        parts += ((x - parts[0].to(tl.float32)).to(tl.float16),)
    return parts


@triton.jit
def load_split(pointers: tl.tensor, distance: tl.tensor, ROUNDED: tl.constexpr = False) -> tl.tuple:
    parts: tl.tuple = (tl.load(pointers),)
    if not ROUNDED:
        parts += (tl.load(pointers + distance),)
    return parts


@triton.jit
def split_dot(a: tl.tuple, b: tl.tuple, acc: tl.tensor) -> tl.tensor:
    if len(a) == 2:
        acc = tl.dot(a[1], b[0], acc)
    if len(b) == 2:
        acc = tl.dot(a[0], b[1], acc)
    return tl.dot(a[0], b[0], acc)


def split_tensor(x: Tensor) -> Tensor:
    """fp16 [2, ...]: the two parts of x, contiguous."""
    parts = x.new_empty((2, *x.shape), dtype=torch.float16)
    torch.sub(x, parts[0].copy_(x), out=parts[1])
    return parts
