"""The calls with the options that other vision transformers need, at their shapes, for the compile check."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from freesam.kernels.cuda import Portable
from freesam.kernels.operands import Activation, Norm, Quantized, Rotary, Smoothing, Weight, padded_width

Call = Callable[[], object]


def vit_workloads(kernels: Portable, device: str) -> dict[str, Call]:
    """By name. Each option is in one call."""
    half = torch.float16

    def randn(*shape: int, dtype: torch.dtype = torch.float32, scale: float = 1.0) -> Tensor:
        return (scale * torch.randn(shape, device=device)).to(dtype)

    def operands(m: int, n: int, k: int, group: int = 0) -> tuple[Quantized, Weight, Tensor]:
        rows, matrix = (randn(count, padded_width(k), dtype=torch.int8, scale=30) for count in (m, n))
        scales = randn(-(-k // (group or k)), m, scale=0.03)
        return Quantized(rows, scales, group or k), Weight(matrix, randn(n, scale=1e-3)), randn(n)

    def qkv(tokens: int, prefix: int, halves: bool) -> Call:
        angles = randn(tokens - prefix, 64)
        rotary = Rotary(angles.cos(), angles.sin(), halves, tokens, {})
        return partial(kernels.linear, *operands(tokens, 3072, 1024), dtype=half, rotary=rotary)

    def lin1(m: int, hidden: int, k: int, gelu: Activation) -> Call:
        smoothing = Smoothing(randn(hidden), randn(hidden))
        return partial(kernels.linear_quantize, *operands(m, hidden << gelu.gated, k), smoothing, gelu=gelu)

    def lin2(m: int, n: int, hidden: int, group: int) -> Call:
        residual = randn(m, n, dtype=half)
        return partial(kernels.linear, *operands(m, n, hidden, group), dtype=half, residual=residual)

    def attend(grid: tuple[int, int, int], window: tuple[int, int], size: int) -> Call:
        return partial(kernels.tiled_attention, randn(*grid, 3, 16, size, dtype=half), window, size**-0.5)

    swiglu, rows, vector = Activation("silu", gated=True), randn(6432, 1024, dtype=half), randn(1024)
    floats = rows, Weight(randn(5472, 1024, dtype=half, scale=0.03)), randn(5472)
    return {
        "SAM 3 qkv": qkv(5184, 0, False),
        "SAM 3 window attention": attend((1, 72, 72), (24, 24), 64),
        "SAM 3 lin2": lin2(5184, 1024, 4736, kernels.group_for(4736)),
        "DINOv3 qkv": qkv(201, 5, True),
        "SigLIP attention": attend((32, 1, 729), (1, 729), 72),
        "SigLIP lin1": lin1(729, 4304, 1152, Activation("tanh_gelu")),
        "RMSNorm, quantize": partial(
            kernels.quantize, rows, Smoothing(vector, vector), Norm(vector, None, 1e-6)
        ),
        "SwiGLU lin1": lin1(6432, 2736, 1024, swiglu),
        "SwiGLU lin1 fp16": partial(kernels.linear, *floats, dtype=half, gelu=swiglu),
        "SwiGLU lin2": lin2(201, 1024, 2736, 128),
    }
