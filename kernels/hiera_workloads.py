"""The calls of the kernels that SAM 2's encoder adds, at its shapes, for the tuner and the compile check."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from freesam.kernels.cuda import Portable
from freesam.kernels.operands import Norm, Quantized, Smoothing, Weight

# The first stage's width and heads, and the third's window.
HIERAS = {"hiera_t": (96, 1, 14), "hiera_b+": (112, 2, 14), "hiera_l": (144, 2, 16)}

Call = Callable[[], object]


def hiera_workloads(kernels: Portable, model: str, device: str) -> dict[str, tuple[str, Call]]:
    """As `workloads`, with no kind where SAM's shapes choose the tile. Labels count stages from 1."""
    first, heads, third = HIERAS[model]

    def randn(*shape: int, dtype: torch.dtype = torch.float16, scale: float = 1.0) -> Tensor:
        return (scale * torch.randn(shape, device=device)).to(dtype)

    def vector(size: int) -> Tensor:
        return randn(size, dtype=torch.float32)

    def layer(n: int, k: int) -> tuple[Weight, Tensor]:
        return Weight(randn(n, k, scale=k**-0.5)), vector(n)

    def rows(stage: int) -> tuple[Tensor, Norm]:
        width = first << stage
        return randn(1, 256 >> stage, 256 >> stage, width), Norm(vector(width), vector(width), 1e-6)

    def attend(stage: int, window: int, pooled: bool = False, dtype: torch.dtype = torch.float16) -> Call:
        side, count, size = 256 >> stage, heads << stage + pooled, first // heads
        qkv = randn(1, side, side, 3, count, size, dtype=dtype)
        operands = qkv, (window, window), size**-0.5, vector(count * size)
        return partial(kernels.window_attention, *operands, pooled=pooled)

    def stem(dtype: torch.dtype) -> Call:
        shapes = (1, 3, 1024, 1024), (first, 3, 8, 8), (256, 256, first)
        return partial(kernels.stem, *(randn(*shape, dtype=dtype) for shape in shapes))

    calls = {"stem": ("stem_16", stem(torch.float16)), "stem fp32": ("stem_32", stem(torch.float32))}
    for stage, window in enumerate((8, 4)):
        c, limit, at = first << stage, 144 << stage, f", stage {stage + 1}"
        linear, kind = partial(kernels.norm_linear, *rows(stage)), f"norm_linear_{limit}"
        calls["qkv" + at] = kind, partial(linear, *layer(3 * c, c))
        calls["pooling qkv" + at] = kind, partial(linear, *layer(6 * c, c))
        calls["shortcut" + at] = kind, partial(linear, *layer(2 * c, c), pooled=True)
        calls["attention" + at] = "windows", attend(stage, window)
        calls["pooling attention" + at] = "windows", attend(stage, window, pooled=True)
        if kernels.PATCH:
            for label, wider in {"norm, qkv, attention": 1, "norm, qkv, pooling attention": 2}.items():
                operands = *layer(3 * c * wider, c), (heads << stage) * wider, window, 0.1, wider == 2
                calls[label + at] = "", partial(kernels.norm_attention, *rows(stage), *operands)
        mlp = partial(kernels.mlp, *rows(stage), *layer(4 * c, c), *layer(c, 4 * c))
        calls["MLP" + at] = f"mlp_{limit}", mlp
    x, norm = rows(2)
    smoothing = Smoothing(vector(x.shape[-1]), vector(x.shape[-1]))
    wide, hidden = 4 * first, 16 * first

    def int8(k: int, group: int) -> Quantized:
        return Quantized(
            randn(4096, k, dtype=torch.int8, scale=35), vector(4096).repeat(k // group, 1), group
        )

    def int8_layer(n: int, k: int) -> tuple[Weight, Tensor]:
        return Weight(randn(n, k, dtype=torch.int8, scale=35), vector(n) / 1e5), vector(n)

    whole = int8(wide, wide)
    add = partial(kernels.linear, dtype=torch.float16, residual=x.flatten(0, 2))
    requantize = partial(kernels.linear_quantize, whole, *int8_layer(hidden, wide))
    return calls | {
        "qkv, stage 3": (
            "",
            partial(kernels.linear, whole, *int8_layer(3 * wide, wide), dtype=torch.float16),
        ),
        "proj, stage 3": ("", partial(add, x.flatten(0, 2), *layer(wide, wide))),
        "lin1, stage 3": ("", partial(requantize, Smoothing(vector(hidden), vector(hidden)))),
        "lin2, stage 3": (
            "",
            partial(add, int8(hidden, kernels.group_for(hidden)), *int8_layer(wide, hidden)),
        ),
        "norm, quantize": ("quantize", partial(kernels.quantize, x.flatten(0, 2), smoothing, norm)),
        "attention, stage 3": ("windows", attend(2, third)),
        "global attention": ("windows_global", attend(2, 64)),
        "pooling attention, stage 3": ("windows", attend(2, third, pooled=True)),
        "attention, stage 4": ("windows", attend(3, third // 2)),
        "attention fp32": ("windows_32", attend(2, third, dtype=torch.float32)),
    }
