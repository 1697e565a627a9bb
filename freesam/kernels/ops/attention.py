"""The attention operators, on [B, heads, tokens, D] tensors of any strides. `scale` is the factor itself.

The output is contiguous in [B, N, heads, D] order when `q.stride(1) < q.stride(2)`, and else as it stands.
"""

import torch
from torch import Tensor

from freesam.errors import FreesamError
from freesam.kernels import checks, dispatch
from freesam.kernels.ops.library import define

MAX_HEAD_SIZE = 256


def _check(q: Tensor, k: Tensor, v: Tensor) -> None:
    checks.axes("Q", q, "[B, heads, tokens, D]", 4)
    checks.dtype("Q", q, checks.FLOATS)
    batch, heads, _, size = q.shape
    if not 1 <= size <= MAX_HEAD_SIZE:
        raise FreesamError(f"Q must have a head size from 1 to {MAX_HEAD_SIZE}, not {size}")
    for name, x in ("K", k), ("V", v):
        checks.axes(name, x, "[B, heads, tokens, D]", 4)
        checks.same("dtype", name, x.dtype, "Q", q.dtype)
        checks.same("device", name, x.device, "Q", q.device)
        shape = x.shape
        checks.same("batch, heads and head size", name, (*shape[:2], shape[3]), "Q", (batch, heads, size))
    checks.same("length", "V", v.shape[2], "K", k.shape[2])


def _check_rel(q: Tensor, k: Tensor, v: Tensor, by_row: Tensor, by_column: Tensor) -> None:
    _check(q, k, v)
    for name, x in ("rel_pos_h", by_row), ("rel_pos_w", by_column):
        checks.axes(name, x, "[B, heads, tokens, side]", 4)
        checks.same("dtype", name, x.dtype, "Q", q.dtype)
        checks.same("device", name, x.device, "Q", q.device)
        checks.same("batch, heads and length", name, tuple(x.shape[:3]), "Q", tuple(q.shape[:3]))
    height, width = by_row.shape[3], by_column.shape[3]
    if height * width != k.shape[2]:
        raise FreesamError(
            f"rel_pos_h and rel_pos_w describe a grid of {height} x {width}, but K has {k.shape[2]} tokens"
        )


def _outputs(q: Tensor) -> tuple[Tensor, Tensor]:
    order = (0, 2, 1, 3) if q.stride(1) < q.stride(2) else (0, 1, 2, 3)
    out = torch.empty_permuted(q.shape, order, dtype=q.dtype, device=q.device)
    return out, q.new_empty(q.shape[:3], dtype=torch.float32)


def _attend(
    q: Tensor, k: Tensor, v: Tensor, scale: float, bias: tuple[Tensor, Tensor] | None, causal: bool
) -> tuple[Tensor, Tensor]:
    if not q.numel() or not k.numel():
        out, lse = _outputs(q)
        return out.zero_(), lse.fill_(-torch.inf)
    out, lse = dispatch.backend(q.device).attention(q, k, v, scale, bias=bias, causal=causal)
    if not (out.transpose(1, 2) if q.stride(1) < q.stride(2) else out).is_contiguous():
        out = _outputs(q)[0].copy_(out)
    return out, lse


def _real_flash_attn(q: Tensor, k: Tensor, v: Tensor, scale: float, causal: bool) -> tuple[Tensor, Tensor]:
    _check(q, k, v)
    return _attend(q, k, v, scale, None, causal)


def _fake_flash_attn(q: Tensor, k: Tensor, v: Tensor, scale: float, causal: bool) -> tuple[Tensor, Tensor]:
    _check(q, k, v)
    return _outputs(q)


def _real_flash_attn_rel(
    q: Tensor, k: Tensor, v: Tensor, by_row: Tensor, by_column: Tensor, scale: float
) -> Tensor:
    _check_rel(q, k, v, by_row, by_column)
    return _attend(q, k, v, scale, (by_row, by_column), False)[0]


def _fake_flash_attn_rel(
    q: Tensor, k: Tensor, v: Tensor, by_row: Tensor, by_column: Tensor, scale: float
) -> Tensor:
    _check_rel(q, k, v, by_row, by_column)
    return _outputs(q)[0]


flash_attn = define(
    "flash_attn(Tensor q, Tensor k, Tensor v, float scale, bool causal) -> (Tensor, Tensor)",
    _real_flash_attn,
    _fake_flash_attn,
)
flash_attn_rel = define(
    "flash_attn_rel(Tensor q, Tensor k, Tensor v, Tensor rel_pos_h, Tensor rel_pos_w, float scale) -> Tensor",
    _real_flash_attn_rel,
    _fake_flash_attn_rel,
)
