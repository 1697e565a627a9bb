"""fp32 matmuls on the fp16 tensor cores.

A value is split into its nearest fp16 and the fp16 nearest to the rest, which together keep 22 bits. TF32
keeps 11, and that visibly moves the masks. Values must be within fp16's range, as normalised ones are.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def split(x: tl.tensor) -> tl.tuple:
    high = x.to(tl.float16)
    return high, (x - high.to(tl.float32)).to(tl.float16)


@triton.jit
def load_split(pointers: tl.tensor, distance: tl.tensor) -> tl.tuple:
    return tl.load(pointers), tl.load(pointers + distance)


@triton.jit
def split_dot(a: tl.tuple, b: tl.tuple, acc: tl.tensor) -> tl.tensor:
    return tl.dot(a[0], b[0], tl.dot(a[0], b[1], tl.dot(a[1], b[0], acc)))


def split_tensor(x: Tensor) -> Tensor:
    """fp16 [2, ...]: the two parts of x, contiguous."""
    parts = x.new_empty((2, *x.shape), dtype=torch.float16)
    torch.sub(x, parts[0].copy_(x), out=parts[1])
    return parts
