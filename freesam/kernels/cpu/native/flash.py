"""Flash attention in the native library, with the same contracts as the reference."""

import torch
from torch import Tensor

from freesam.kernels.cpu.native.library import Library, empty, plain, require
from freesam.kernels.operands import Positions

_FP32, _INT16, _BF16 = range(3)


def _kind(dtype: torch.dtype, rounded: bool) -> int:
    return _INT16 if rounded else _BF16 if dtype == torch.bfloat16 else _FP32


def _call(library: Library, function: str, *arguments: Tensor | int | float | None) -> None:
    arguments = *arguments, torch.get_num_threads()
    workspace = empty(library.call(function, *arguments, None), dtype=torch.uint8)
    library.call(function, *arguments, workspace)


def attention(
    library: Library,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    bias: tuple[Tensor, Tensor] | None,
    causal: bool,
    rounded: bool,
) -> tuple[Tensor, Tensor]:
    """For q and k that are not empty."""
    (batch, heads, n, size), count = q.shape, k.shape[2]
    sides = (0, 0) if bias is None else (bias[0].shape[3], bias[1].shape[3])
    require(k.shape[2:] == v.shape[2:] == (count, size) and (bias is None or sides[0] * sides[1] == count))

    def operand(x: Tensor, tokens: int) -> Tensor:
        x = x.detach().float()
        return (x if x.stride(3) == 1 else x.contiguous()).expand(batch, heads, tokens, -1)

    inputs = [operand(q, n), operand(k, count), operand(v, count)]
    terms = inputs[:2] if bias is None else [operand(term, n) for term in bias]
    out, lse = torch.empty_like(inputs[0]), empty(batch, heads, n)
    out = out if out.stride(3) == 1 else empty(*q.shape)
    strides = torch.tensor([x.stride()[:3] for x in (*inputs, *terms, out)], dtype=torch.int64, device="cpu")
    sizes = batch, heads, n, count, size, *sides
    _call(
        library,
        "attention",
        *inputs,
        *terms,
        out,
        lse,
        strides,
        *sizes,
        float(scale),
        causal,
        _kind(q.dtype, rounded),
    )
    return out.to(q.dtype), lse


def grid_attention(
    library: Library, qkv: Tensor, positions: Positions, scale: float, value_bias: Tensor, rounded: bool
) -> Tensor:
    batch, height, width, parts, heads, size = qkv.shape
    tables, window = torch.cat([positions.height, positions.width]), positions.window
    require(parts == 3 and tables.shape == (2 * sum(window) - 2, size) and value_bias.numel() == heads * size)
    out = empty(batch, height, width, heads * size)
    sizes = batch, height, width, heads, size, *window
    kind = _kind(qkv.dtype, rounded)
    _call(library, "grid_attention", *map(plain, (qkv, tables, value_bias)), out, *sizes, float(scale), kind)
    return out.to(qkv.dtype)
