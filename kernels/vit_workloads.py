"""The calls with the options that other vision transformers need, at their shapes, for the compile check."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from freesam.kernels.cuda import Portable
from freesam.kernels.operands import (
    Activation,
    Angles,
    Norm,
    Quantized,
    QueryKey,
    Smoothing,
    Weight,
    padded_width,
)

Call = Callable[[], object]


def vit_workloads(kernels: Portable) -> dict[str, Call]:
    """By name, on the meta device. Each option is in one call."""
    half = torch.float16

    def empty(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device="meta")

    def operands(m: int, n: int, k: int, group: int = 0) -> tuple[Quantized, Weight, Tensor]:
        rows = Quantized.empty(m, padded_width(k), group or padded_width(k), torch.device("meta"))
        return rows, Weight(empty(n, padded_width(k), dtype=torch.int8), empty(n)), empty(n)

    def qkv(tokens: int, halves: bool, norm: Norm | None = None) -> Call:
        query_key = QueryKey(64, norm, Angles(empty(tokens, 64), halves))
        return partial(kernels.linear, *operands(tokens, 3072, 1024), dtype=half, query_key=query_key)

    def lin1(m: int, hidden: int, k: int, activation: Activation) -> Call:
        given = *operands(m, 2 * hidden if activation.gated else hidden, k), Smoothing(*empty(2, hidden))
        return partial(kernels.linear_quantize, *given, activation=activation)

    def attend(grid: tuple[int, int, int], window: tuple[int, int], size: int) -> Call:
        return partial(kernels.tiled_attention, empty(*grid, 3, 16, size, dtype=half), window, size**-0.5)

    rows, lin2 = empty(5184, 1024, dtype=half), operands(5184, 1024, 4736, kernels.group_for(4736))
    return {
        "SAM 3 qkv": qkv(5184, False),
        "SAM 3 window attention": attend((1, 72, 72), (24, 24), 64),
        "SAM 3 proj": partial(kernels.linear, *operands(5184, 1024, 1024), dtype=half, residual=rows),
        "SAM 3 lin2": partial(kernels.linear, *lin2, dtype=half, residual=rows),
        "DINOv3 qkv, with q/k norms": qkv(201, True, Norm(empty(2, 64), empty(2, 64), 1e-6)),
        "SigLIP attention": attend((32, 1, 729), (1, 729), 72),
        "SigLIP lin1": lin1(729, 4304, 1152, Activation("tanh_gelu")),
        "SwiGLU lin1": lin1(6432, 2736, 1024, Activation("silu", gated=True)),
        "RMSNorm": partial(kernels.quantize, rows, Smoothing(*empty(2, 1024)), Norm(empty(1024), None, 1e-6)),
    }
