"""Attention by the native library, or else by torch in fp32, for a slice of queries at a time."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

from freesam.kernels import reference
from freesam.kernels.cpu import floats
from freesam.kernels.cpu.native import flash, library
from freesam.kernels.operands import Positions

# 4 MiB of fp32 stays in the cache between the matmuls, the bias and the softmax.
_SCORES_AT_ONCE = 1 << 20
# With this many keys, one head's matmuls are large enough to be worth separate calls to oneDNN.
_MANY_KEYS = 1024

Bias = tuple[Tensor, Tensor]

_flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu


def _query_slices(queries: int, scores_each: int) -> list[slice]:
    step = max(32, _SCORES_AT_ONCE // scores_each)
    return [slice(start, start + step) for start in range(0, queries, step)]


def _attend_by_flash(
    q: Tensor, k: Tensor, v: Tensor, scale: float, bias: Bias | None, causal: bool = False
) -> tuple[Tensor, Tensor]:
    """torch's flash kernel on fp32 [heads, tokens, D]; returns the output and the log-sum-exp."""
    if scale <= 0:  # The kernel scales its causal mask of -inf too.
        q, scale = q * scale, 1.0
    q, k, v = (x.contiguous()[None] for x in (q, k, v))
    if bias is None:
        out, lse = _flash(q, k, v, is_causal=causal, scale=scale)
        return out[0], lse[0]
    out, lse = torch.empty_like(q), q.new_empty(q.shape[:3])
    by_row, by_column = bias[0].contiguous(), bias[1].contiguous()
    for part in _query_slices(q.shape[2], k.shape[:3].numel()):
        mask = (by_row[None, :, part, :, None] + by_column[None, :, part, None, :]).flatten(3)
        if causal:
            future = mask.new_ones(mask.shape[2:], dtype=torch.bool).triu(part.start + 1)
            mask.masked_fill_(future, -torch.inf)
        out[:, :, part], lse[:, :, part] = _flash(q[:, :, part], k, v, attn_mask=mask, scale=scale)
    return out[0], lse[0]


def _attend_by_matmuls(q: Tensor, k: Tensor, v: Tensor, scale: float, bias: Bias) -> Tensor:
    """The same output from oneDNN's matmuls, a head at a time."""
    out = q.new_empty(q.shape)
    for head in range(len(q)):
        queries, keys, values = q[head] * scale, k[head].contiguous(), v[head].T.contiguous()
        by_row, by_column = bias[0][head], bias[1][head]
        for part in _query_slices(len(queries), len(keys)):
            scores = floats.matmul(queries[part], keys)
            grid = scores.unflatten(1, (by_row.shape[1], -1))
            grid.add_(by_row[part, :, None]).add_(by_column[part, None, :])
            out[head, part] = floats.matmul(torch.softmax(scores, 1, out=scores), values)
    return out


@torch.no_grad()
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    *,
    bias: Bias | None = None,
    causal: bool = False,
    rounded: bool = False,
) -> tuple[Tensor, Tensor]:
    """Softmax attention of q [B, heads, N, D] on k and v [B, heads, T, D]: see the reference."""
    out = torch.zeros_like(q)
    lse = q.new_full(q.shape[:3], -torch.inf, dtype=torch.float32)
    if not q.numel() or not k.numel():  # The flash kernel would divide by zero.
        return out, lse
    if built := library.current():
        return flash.attention(built, q, k, v, scale, bias, causal, rounded)
    if bias is not None:
        bias = bias[0].expand(*q.shape[:3], -1), bias[1].expand(*q.shape[:3], -1)
    k, v = (x.expand(*q.shape[:2], -1, -1) for x in (k, v))
    for i in range(len(q)):
        terms = None if bias is None else (bias[0][i].float(), bias[1][i].float())
        out[i], lse[i] = _attend_by_flash(q[i].float(), k[i].float(), v[i].float(), scale, terms, causal)
    return out, lse


def _pair_vectors(table: Tensor) -> Tensor:
    """A relative-position table as fp32 [query line, key line, D]."""
    size = (len(table) + 1) // 2
    line = torch.arange(size, device=table.device)
    return table.float()[line[:, None] - line + size - 1]


def _by_head(x: Tensor) -> Tensor:
    """[h, w, heads, D] to [heads, h * w, D]."""
    return x.permute(2, 0, 1, 3).flatten(1, 2)


def _attend_in_window(qkv: Tensor, row_vectors: Tensor, column_vectors: Tensor, scale: float) -> Tensor:
    """One window's part of qkv [h, w, 3, heads, D]. Its keys are padded, and its queries need not be."""
    height, width = qkv.shape[:2]
    window = len(row_vectors), len(column_vectors)
    q, k, v = qkv.float().unbind(2)
    q = q.contiguous()
    by_row = torch.einsum("yxhd,ykd->yxhk", q, row_vectors[:height])
    by_column = torch.einsum("yxhd,xkd->yxhk", q, column_vectors[:width])
    if (height, width) != window:
        k, v = (F.pad(x, (0, 0, 0, 0, 0, window[1] - width, 0, window[0] - height)) for x in (k, v))
    q, k, v, bias = _by_head(q), _by_head(k), _by_head(v), (_by_head(by_row), _by_head(by_column))
    if k.shape[1] >= _MANY_KEYS and floats.onednn_missing() is None:
        out = _attend_by_matmuls(q, k, v, scale, bias)
    else:
        out, _ = _attend_by_flash(q, k, v, scale, bias)
    return out.unflatten(1, (height, width)).permute(1, 2, 0, 3)


@torch.no_grad()
def grid_attention(
    qkv: Tensor, positions: Positions, scale: float, value_bias: Tensor, *, rounded: bool = False
) -> Tensor:
    """SAM's attention on qkv [B, H, W, 3, heads, D], one window at a time; returns [B, H, W, C]."""
    if qkv.numel() and (built := library.current()):
        tables = torch.cat([positions.height, positions.width])
        return flash.grid_attention(
            built, qkv, positions.window, scale, value_bias, tables=tables, rounded=rounded
        )
    batch, height, width, _, heads, depth = qkv.shape
    window = positions.window
    rows = [slice(top, top + window[0]) for top in range(0, height, window[0])]
    columns = [slice(left, left + window[1]) for left in range(0, width, window[1])]
    out = qkv.new_empty(batch, height, width, heads, depth)
    vectors = _pair_vectors(positions.height), _pair_vectors(positions.width)
    for at in itertools.product(range(batch), rows, columns):
        torch.add(_attend_in_window(qkv[at], *vectors, scale), value_bias.reshape(heads, depth), out=out[at])
    return out.flatten(3)


@torch.no_grad()
def window_attention(
    qkv: Tensor,
    window: tuple[int, int],
    scale: float,
    value_bias: Tensor,
    *,
    pooled: bool = False,
    rounded: bool = False,
) -> Tensor:
    if qkv.numel() and (built := library.current()):
        return flash.grid_attention(built, qkv, window, scale, value_bias, pooled=pooled, rounded=rounded)
    return reference.window_attention(qkv, window, scale, value_bias, pooled=pooled, attend=attention)


@torch.no_grad()
def tiled_attention(qkv: Tensor, window: tuple[int, int], scale: float, *, rounded: bool = False) -> Tensor:
    if window != (qkv.shape[1], qkv.shape[2]):
        return window_attention(qkv, window, scale, qkv.new_zeros(qkv.shape[4:].numel()), rounded=rounded)
    return reference.tiled_attention(qkv, window, scale, rounded=rounded, attend=attention)
