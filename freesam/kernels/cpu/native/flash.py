"""Flash attention in the native library, with the same contracts as the reference."""

import torch
from torch import Tensor

from freesam.kernels.cpu.native.library import Library, empty, plain, require

_FP32, _ROUNDED, _BF16 = range(3)


def _kind(dtype: torch.dtype, rounded: bool) -> int:
    return _ROUNDED if rounded else _BF16 if dtype == torch.bfloat16 else _FP32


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
    library.run(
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
    library: Library,
    qkv: Tensor,
    window: tuple[int, int],
    scale: float,
    value_bias: Tensor,
    *,
    tables: Tensor | None = None,
    pooled: bool = False,
    rounded: bool = False,
) -> Tensor:
    """Also `window_attention`. tables: the rows' relative positions and then the columns'."""
    (batch, height, width, parts, heads, size), step = qkv.shape, 1 + pooled
    require(parts == 3 and value_bias.numel() == heads * size)
    require(all(side > 0 and side % step == 0 for side in (height, width, *window)))
    require(tables is None or (tables.shape == (2 * sum(window) - 2, size) and not pooled))
    out, kind = empty(batch, height // step, width // step, heads * size), _kind(qkv.dtype, rounded)
    sizes = batch, height, width, heads, size, *window, step
    library.run("grid_attention", *map(plain, (qkv, tables, value_bias)), out, *sizes, float(scale), kind)
    return out.to(qkv.dtype)
