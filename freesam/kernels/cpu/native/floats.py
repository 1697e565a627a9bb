"""An fp32 matmul whose result does not depend on the number of threads."""

import numpy as np
import torch
from torch import Tensor

from freesam.kernels.cpu.native.library import Library, require


def matmul(library: Library, a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` for fp32 matrices, or batches of them, that are not empty. The result may be strided."""
    if b.ndim == 2 and a.ndim > 2:
        return matmul(library, a.flatten(0, -2), b).unflatten(0, a.shape[:-1])
    if a.ndim > 2 or b.ndim > 2:
        batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        a, b = (x.expand(*batch, -1, -1).reshape(-1, *x.shape[-2:]) for x in (a, b))
        each = [matmul(library, *pair) for pair in zip(a, b, strict=True)]
        return (each[0][None] if len(each) == 1 else torch.stack(each)).unflatten(0, batch)
    if not b.is_contiguous() and b.numel() > a.numel():  # the library reads only a in place
        return matmul(library, b.T, a.T.contiguous()).T
    require(a.shape[1] == len(b) and a.dtype == b.dtype == torch.float32)
    out = a.new_empty((len(a), b.shape[1]))
    library.call(
        "float_product", a, *a.stride(), b.contiguous(), out, *out.shape, len(b), torch.get_num_threads()
    )
    return out
