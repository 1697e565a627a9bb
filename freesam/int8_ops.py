"""The LLM.int8 operations under bitsandbytes' names, on the CPU and CUDA, and a linear layer made of them.

All take tensors of any strides, are for inference only, and raise `FreesamError` for a bad argument.
"""

from numbers import Real

import torch
from torch import Tensor

from freesam.errors import FreesamError
from freesam.kernels import checks, ops
from freesam.layers.llm_int8 import LLMInt8Linear

__all__ = ["LLMInt8Linear", "double_quant", "extract_outliers", "igemmlt", "mm_dequant", "transform"]

# bitsandbytes records a tiled layout here. Ours are all row-major, so the state is never read.
_State = tuple[torch.Size, str]
_Coo = tuple[list[int], list[int], list[float]]


def _check_buffer(name: str, buffer: Tensor | None, shape: torch.Size, device: torch.device) -> None:
    if buffer is not None:
        checks.tensors(**{name: buffer})
        checks.same("shape", name, list(buffer.shape), "the result", list(shape))
        checks.same("device", name, buffer.device, "A", device)


def _outliers(a: Tensor, threshold: float) -> _Coo:
    matrix = a.flatten(0, -2)
    rows, columns = (matrix.abs() > threshold).nonzero(as_tuple=True)
    return rows.tolist(), columns.tolist(), matrix[rows, columns].tolist()


def double_quant(
    A: Tensor, *, threshold: float = 0.0, out_row: Tensor | None = None, out_col: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, Tensor, _Coo | None]:
    """Quantize A [M, K] or [b, M, K] by rows and by columns: `(out_row, out_col, row_stats, col_stats, coo)`.

    The stats are the absolute maxima, [M] or [b, M] and [K], in A's dtype. The outputs have A's shape and
    are int8 `round(A / stat * 127)`, evaluated in A's dtype; a row or column of zeros gives zeros.
    threshold: if not 0, larger magnitudes count as 0, and `coo` lists their (rows, columns, values) in
    row-major order. Otherwise `coo` is None.
    out_row, out_col: buffers of any dtype, which are filled and returned.
    """
    checks.tensors(A=A)
    if not isinstance(threshold, (float, Real)):
        raise FreesamError(f"threshold must be a number, not {threshold!r}")
    _check_buffer("out_row", out_row, A.shape, A.device)
    _check_buffer("out_col", out_col, A.shape, A.device)
    by_row, by_column, row_stats, col_stats = ops.double_quant(A, float(threshold))
    coo = _outliers(A, threshold) if threshold else None
    by_row = by_row if out_row is None else out_row.copy_(by_row)
    by_column = by_column if out_col is None else out_col.copy_(by_column)
    return by_row, by_column, row_stats, col_stats, coo


def transform(A: Tensor, *, transpose: bool = False) -> tuple[Tensor, _State]:
    """`(A, state)`, or with `transpose` a contiguous A.T, for A [M, K] or each matrix of A [b, M, K]."""
    checks.tensors(A=A)
    checks.axes("A", A, "[M, K] or [b, M, K]", 2, 3)
    out = A.mT.contiguous() if transpose else A
    return out, (out.shape, "row")


def igemmlt(A: Tensor, B: Tensor, *, out: Tensor | None = None) -> tuple[Tensor, _State]:
    """`(A @ B.T, state)`, exactly, in int32, for int8 A [M, K] or [b, M, K] and int8 B [N, K].

    out: an int32 buffer, which is filled and returned.
    """
    checks.tensors(A=A, B=B)
    result = ops.igemmlt(A, B)
    if out is not None:
        _check_buffer("out", out, result.shape, A.device)
        checks.dtype("out", out, (torch.int32,))
        result = out.copy_(result)
    return result, (result.shape, "row")


def mm_dequant(
    C: Tensor, state: _State | None, row_stats: Tensor, col_stats: Tensor, *, bias: Tensor | None = None
) -> Tensor:
    """`C * (row_stats / 127) * (col_stats / 127) + bias` in fp32, cast to `mm_dequant.output_dtype`.

    C: int32 [M, N] or [b, M, N]. The result is [M, N] or [b * M, N].
    row_stats: one for each row of the result, flat or as [b, M].
    col_stats, bias: [N].
    """
    checks.tensors(C=C, row_stats=row_stats, col_stats=col_stats)
    if bias is not None:
        checks.tensors(bias=bias)
    dtype = mm_dequant.output_dtype  # type: ignore[attr-defined]
    return ops.mm_dequant(C, row_stats, col_stats, bias, dtype)


mm_dequant.output_dtype = torch.bfloat16  # type: ignore[attr-defined]


def extract_outliers(A: Tensor, state: _State | None, idx: Tensor) -> Tensor:
    """A contiguous `A[:, idx]`, for A [M, K] and int32 or int64 idx [count]."""
    checks.tensors(A=A, idx=idx)
    return ops.extract_outliers(A, idx)
