"""The LLM.int8 operators. All but the matmul are bound by memory, and are plain torch on every device."""

import torch
from torch import Tensor

from freesam.errors import FreesamError
from freesam.kernels import checks, dispatch
from freesam.kernels.ops.library import define

Quantization = tuple[Tensor, Tensor, Tensor, Tensor]


def _fake_double_quant(a: Tensor, threshold: float) -> Quantization:
    checks.axes("A", a, "[M, K] or [b, M, K]", 2, 3)
    checks.dtype("A", a, checks.FLOATS)
    if not threshold >= 0:
        raise FreesamError(f"threshold must be 0 or more, not {threshold}")
    by_row, by_column = (a.new_empty(a.shape, dtype=torch.int8) for _ in range(2))
    return by_row, by_column, a.new_empty(a.shape[:-1]), a.new_empty(a.shape[-1])


def _double_quant(a: Tensor, threshold: float) -> Quantization:
    outputs = by_row, by_column, row_stats, col_stats = _fake_double_quant(a, threshold)
    if not a.numel():
        return by_row, by_column, row_stats.zero_(), col_stats.zero_()
    sizes = a.abs()
    if threshold:
        outliers = sizes > threshold
        a, sizes = a.masked_fill(outliers, 0), sizes.masked_fill_(outliers, 0)
    torch.amax(sizes, -1, out=row_stats)
    torch.amax(sizes, tuple(range(a.dim() - 1)), out=col_stats)
    for out, stats in (by_row, row_stats[..., None]), (by_column, col_stats):
        out.copy_(torch.div(a, stats.masked_fill(stats == 0, 1), out=sizes).mul_(127).round_())
    return outputs


def _check_igemmlt(a: Tensor, b: Tensor) -> None:
    checks.axes("A", a, "[M, K] or [b, M, K]", 2, 3)
    checks.axes("B", b, "[N, K]", 2)
    checks.dtype("A", a, (torch.int8,))
    checks.dtype("B", b, (torch.int8,))
    checks.same("device", "B", b.device, "A", a.device)
    checks.same("inner size", "B", b.shape[1], "A", a.shape[-1])


def _igemmlt(a: Tensor, b: Tensor) -> Tensor:
    _check_igemmlt(a, b)
    shape = *a.shape[:-1], len(b)
    if not a.numel() or not b.numel():
        return a.new_zeros(shape, dtype=torch.int32)
    return dispatch.backend(a.device).int8_matmul(a.flatten(0, -2), b).view(shape)


def _fake_igemmlt(a: Tensor, b: Tensor) -> Tensor:
    _check_igemmlt(a, b)
    return a.new_empty((*a.shape[:-1], b.shape[0]), dtype=torch.int32)


def _fake_mm_dequant(
    c: Tensor, row_stats: Tensor, col_stats: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    checks.axes("C", c, "[M, N] or [b, M, N]", 2, 3)
    checks.dtype("C", c, (torch.int32,))
    checks.axes("row_stats", row_stats, "[M] or [b, M]", 1, 2)
    rows, columns = c.shape[0] * c.shape[1] if c.dim() == 3 else c.shape[0], c.shape[-1]
    checks.same("number of rows", "row_stats", row_stats.numel(), "C", rows)
    if c.dim() == 3 and row_stats.dim() == 2 and row_stats.shape[1] != 1:
        checks.same("batch", "row_stats", row_stats.shape[0], "C", c.shape[0])
    for name, vector in ("row_stats", row_stats), ("col_stats", col_stats), ("bias", bias):
        if vector is not None:
            checks.dtype(name, vector, checks.FLOATS)
            checks.same("device", name, vector.device, "C", c.device)
            if name != "row_stats":
                checks.axes(name, vector, "[N]", 1)
                checks.same("number of columns", name, vector.shape[0], "C", columns)
    if dtype not in checks.FLOATS:
        raise FreesamError(f"output_dtype must be float32, float16 or bfloat16, not {dtype}")
    return c.new_empty((rows, columns), dtype=dtype)


def _mm_dequant(
    c: Tensor, row_stats: Tensor, col_stats: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    out = _fake_mm_dequant(c, row_stats, col_stats, bias, dtype)
    y = c.flatten(0, -2).float().mul_(row_stats.flatten().float()[:, None] / 127)
    if bias is None:
        return torch.mul(y, col_stats.float() / 127, out=out)
    return torch.add(y.mul_(col_stats.float() / 127), bias, out=out)


def _check_extract_outliers(a: Tensor, idx: Tensor) -> None:
    checks.axes("A", a, "[M, K]", 2)
    checks.axes("idx", idx, "[count]", 1)
    checks.dtype("idx", idx, (torch.int32, torch.int64))
    checks.same("device", "idx", idx.device, "A", a.device)


def _extract_outliers(a: Tensor, idx: Tensor) -> Tensor:
    _check_extract_outliers(a, idx)
    # On a GPU, torch's device-side assert would kill the CUDA context. A graph capture cannot read idx.
    if len(idx) and not (a.is_cuda and torch.cuda.is_current_stream_capturing()):
        for column in torch.stack(idx.aminmax()).tolist():
            if not -a.shape[1] <= column < a.shape[1]:
                raise FreesamError(f"idx holds {column}, but A has {a.shape[1]} columns")
    return a[:, idx].contiguous()


def _fake_extract_outliers(a: Tensor, idx: Tensor) -> Tensor:
    _check_extract_outliers(a, idx)
    return a.new_empty(a.shape[0], idx.shape[0])


double_quant = define(
    "double_quant(Tensor A, float threshold) -> (Tensor, Tensor, Tensor, Tensor)",
    _double_quant,
    _fake_double_quant,
)
igemmlt = define("igemmlt(Tensor A, Tensor B) -> Tensor", _igemmlt, _fake_igemmlt)
mm_dequant = define(
    "mm_dequant(Tensor C, Tensor row_stats, Tensor col_stats, Tensor? bias, ScalarType dtype) -> Tensor",
    _mm_dequant,
    _fake_mm_dequant,
)
extract_outliers = define(
    "extract_outliers(Tensor A, Tensor idx) -> Tensor", _extract_outliers, _fake_extract_outliers
)
