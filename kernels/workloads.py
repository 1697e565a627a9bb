"""Each GPU kernel's call at the shapes of SAM's encoders, for the tuner, the budget and the compile check."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from freesam.kernels.cuda import Portable
from freesam.kernels.cuda.matmul import WIDE
from freesam.kernels.operands import GELU, Norm, Positions, Quantized, Smoothing, Weight

WIDTHS = {"vit_b": (768, 12), "vit_l": (1024, 16), "vit_h": (1280, 16)}
TOKENS = 4096

Call = Callable[[], object]


def workloads(kernels: Portable, model: str, device: str) -> dict[str, tuple[str, Call]]:
    """By name, the kind of tile that a call's portable kernel uses, and the call."""
    c, heads = WIDTHS[model]
    half = torch.float16

    def randn(*shape: int, dtype: torch.dtype = torch.float32, scale: float = 1.0) -> Tensor:
        return (scale * torch.randn(shape, device=device)).to(dtype)

    def int8(*shape: int) -> Tensor:
        return randn(*shape, scale=35).clamp(-127, 127).to(torch.int8)

    def rows(k: int, group: int) -> Quantized:
        return Quantized(int8(TOKENS, k), 0.02 + 0.01 * torch.rand(k // group, TOKENS, device=device), group)

    def layer(n: int, k: int, dtype: torch.dtype = torch.int8) -> tuple[Weight, Tensor]:
        if dtype == torch.int8:
            return Weight(int8(n, k), randn(n).abs() / 35 / k**0.5), randn(n)
        return Weight(randn(n, k, dtype=dtype, scale=k**-0.5)), randn(n)

    def wide(n: int) -> str:
        return "_wide" if n >= WIDE else ""

    def norm(k: int) -> Norm:
        return Norm(randn(k), randn(k), 1e-6)

    def attend(side: int, dtype: torch.dtype) -> Call:
        size = c // heads
        high, wide = randn(2, 2 * side - 1, size, dtype=dtype, scale=0.1)
        qkv = randn(1, 64, 64, 3, heads, size, dtype=dtype)
        return partial(kernels.grid_attention, qkv, Positions(high, wide), size**-0.5, randn(c))

    def flash(
        batch: int, n: int, size: int, side: int = 0, dtype: torch.dtype = half, causal: bool = False
    ) -> Call:
        q, k, v = randn(3, batch, heads, n, size, dtype=dtype)
        terms = randn(2, batch, heads, n, side, dtype=dtype)
        bias = (terms[0], terms[1]) if side else None
        return partial(kernels.attention, q, k, v, size**-0.5, bias=bias, causal=causal)

    x, hidden = randn(TOKENS, c, dtype=half), randn(TOKENS, 4 * c, dtype=half)
    smoothing, wide_smoothing = (Smoothing(randn(k), randn(k)) for k in (c, 4 * c))
    linear = partial(kernels.linear, dtype=half)
    necks = randn(256, 1, 1, c, dtype=half), randn(256, 3, 3, 256, dtype=half)
    return {
        "norm, quantize": ("quantize", partial(kernels.quantize, x, smoothing, norm(c))),
        "qkv": ("linear_8" + wide(3 * c), partial(linear, rows(c, c), *layer(3 * c, c))),
        "window attention": ("grid_window", attend(14, half)),
        "global attention": ("grid_global", attend(64, half)),
        "quantize": ("quantize", partial(kernels.quantize, x, smoothing)),
        "proj": ("linear_8", partial(linear, rows(c, c), *layer(c, c), residual=x)),
        "lin1": (
            "linear_requantize",
            partial(kernels.linear_quantize, rows(c, c), *layer(4 * c, c), wide_smoothing),
        ),
        "lin2": (
            "linear_grouped_deep" if 4 * c > WIDE else "linear_grouped",
            partial(linear, rows(4 * c, kernels.group_for(4 * c)), *layer(c, 4 * c), residual=x),
        ),
        "patch embedding": (
            "linear_16",
            partial(linear, randn(TOKENS, 768, dtype=half), *layer(c, 768, half), residual=x),
        ),
        "neck 1x1": ("neck", partial(kernels.conv_norm, x.view(1, 64, 64, c), necks[0], norm(256))),
        "neck 3x3": (
            "neck",
            partial(kernels.conv_norm, randn(1, 64, 64, 256, dtype=half), necks[1], norm(256), last=True),
        ),
        "norm fp16": ("norm", partial(kernels.layer_norm, x, norm(c))),
        "qkv fp16": ("linear_16" + wide(3 * c), partial(linear, x, *layer(3 * c, c, half))),
        "proj fp16": ("linear_16", partial(linear, x, *layer(c, c, half), residual=x)),
        "lin1 fp16": ("linear_16" + wide(4 * c), partial(linear, x, *layer(4 * c, c, half), activation=GELU)),
        "lin2 fp16": ("linear_16", partial(linear, hidden, *layer(c, 4 * c, half), residual=x)),
        "proj fp32": (
            "linear_32",
            partial(linear, x.float(), *layer(c, c, torch.float32), dtype=torch.float32),
        ),
        "flash 64": ("flash_64", flash(2, 2048, 64)),
        "flash 64, causal": ("flash_64", flash(2, 2048, 64, causal=True)),
        "flash 128": ("flash_128", flash(2, 2048, 128)),
        "flash 128, causal": ("flash_128", flash(2, 2048, 128, causal=True)),
        "flash 256": ("flash_256", flash(2, 2048, 256)),
        "flash, window bias": ("flash_window", flash(25, 196, c // heads, 14)),
        "flash, global bias": ("flash_grid" + "_80" * (c // heads == 80), flash(1, TOKENS, c // heads, 64)),
        "flash fp32": ("flash_fp32", flash(25, 196, c // heads, 14, torch.float32)),
        "flash fp32 256": ("flash_fp32_256", flash(2, 512, 256, dtype=torch.float32)),
        "window attention fp32": ("grid_32", attend(14, torch.float32)),
        "global attention fp32": ("grid_32", attend(64, torch.float32)),
    }
