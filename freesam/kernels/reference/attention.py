"""Attention: plain, in windows, and with a bias that is the sum of a row term and a column term."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from freesam.kernels.operands import Norm, Positions, Weight
from freesam.kernels.reference.linear import max_pooled, norm_linear

_SCORES_AT_ONCE = 1 << 23


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    *,
    bias: tuple[Tensor, Tensor] | None = None,
    causal: bool = False,
    rounded: bool = False,
) -> tuple[Tensor, Tensor]:
    """Softmax attention of q [B, heads, N, D] on k and v [B, heads, T, D], a slice of queries at a time.

    `bias` is ([B, heads, N, Sh], [B, heads, N, Sw]) for keys on a grid of Sh x Sw = T. With `causal`,
    query i sees keys 0 to i. Returns the output, in q's dtype, and the fp32 log-sum-exp [B, heads, N].
    `rounded` allows a backend to multiply fp32 operands in 16 bits, as an int8 model can afford.
    """
    out = torch.empty_like(q) if v.shape[3] == q.shape[3] else q.new_empty((*q.shape[:3], v.shape[3]))
    lse = q.new_empty(q.shape[:3], dtype=torch.float32)
    k, v = k.float(), v.float()
    step = max(16, _SCORES_AT_ONCE // max(1, k.shape[:3].numel()))
    for start in range(0, q.shape[2], step):
        rows = slice(start, start + step)
        scores = (q[:, :, rows].float() * scale) @ k.mT
        if bias is not None:
            by_row, by_column = bias[0][:, :, rows, :, None], bias[1][:, :, rows, None, :]
            scores.unflatten(3, (by_row.shape[3], -1)).add_(by_row).add_(by_column)
        if causal:
            future = torch.ones(scores.shape[2:], dtype=torch.bool, device=q.device).triu(start + 1)
            scores.masked_fill_(future, -torch.inf)
        lse[:, :, rows] = scores.logsumexp(-1)
        out[:, :, rows] = scores.softmax(-1) @ v
    return out, lse


def to_windows(qkv: Tensor, window: tuple[int, int]) -> Tensor:
    """[B, H, W, 3, heads, D] to [3, windows, heads, tokens, D], padded with zeros."""
    qkv = F.pad(qkv, (0, 0) * 3 + (0, -qkv.shape[2] % window[1], 0, -qkv.shape[1] % window[0]))
    cut = qkv.unflatten(2, (-1, window[1])).unflatten(1, (-1, window[0]))
    return cut.permute(5, 0, 1, 3, 6, 2, 4, 7).flatten(5, 6).flatten(1, 3)


def from_windows(x: Tensor, window: tuple[int, int], height: int, width: int) -> Tensor:
    """[windows, heads, tokens, D] to [B, H, W, heads * D], without the padding."""
    counts = (-1, -(-height // window[0]), -(-width // window[1]))
    whole = x.unflatten(2, window).unflatten(0, counts).permute(0, 1, 4, 2, 5, 3, 6)
    return whole.flatten(5).flatten(3, 4).flatten(1, 2)[:, :height, :width].contiguous()


def position_terms(q: Tensor, positions: Positions) -> tuple[Tensor, Tensor]:
    """The row and column terms of the bias for unscaled q [windows, heads, tokens, D]."""
    height, width = positions.window
    token = torch.arange(height * width, device=q.device)[:, None]

    def term(table: Tensor, at: Tensor, size: int) -> Tensor:
        index = at - torch.arange(size, device=q.device) + size - 1
        return (q @ table.to(q.dtype).T).gather(3, index.expand(*q.shape[:3], size))

    return term(positions.height, token // width, height), term(positions.width, token % width, width)


def grid_attention(
    qkv: Tensor, positions: Positions, scale: float, value_bias: Tensor, *, rounded: bool = False
) -> Tensor:
    """SAM's attention on qkv [B, H, W, 3, heads, D], in windows of the tables' size; returns [B, H, W, C].

    Windows that overhang the grid are filled with tokens whose k and v are zero, and these take part in
    the softmax. SAM's padding tokens hold the layer's bias instead, which comes to the same when k and v
    are computed without that bias: k's cancels in the softmax, and v's is added here as `value_bias` [C].

    `rounded` is as for `attention`, and allows 8 bits in a window of 1024 tokens or more.
    """
    q, k, v = to_windows(qkv.float(), positions.window)
    out, _ = attention(q, k, v, scale, bias=position_terms(q, positions))
    return (from_windows(out, positions.window, *qkv.shape[1:3]) + value_bias).to(qkv.dtype)


def window_attention(
    qkv: Tensor,
    window: tuple[int, int],
    scale: float,
    value_bias: Tensor,
    *,
    pooled: bool = False,
    rounded: bool = False,
    attend: Callable[..., tuple[Tensor, ...]] = attention,
) -> Tensor:
    """`grid_attention` without positions. With `pooled`, the queries are `max_pooled`, and the result has
    half of the grid's height and width. These and the window's must then be even."""
    step = 2 if pooled else 1
    queries, small = qkv[:, :, :, :1], (window[0] // step, window[1] // step)
    (q,), (k, v) = (
        to_windows(max_pooled(queries) if pooled else queries, small),
        to_windows(qkv[:, :, :, 1:], window),
    )
    out = from_windows(
        attend(q, k, v, scale, rounded=rounded)[0], small, qkv.shape[1] // step, qkv.shape[2] // step
    )
    return out.add_(value_bias)


def tiled_attention(
    qkv: Tensor,
    window: tuple[int, int],
    scale: float,
    *,
    rounded: bool = False,
    attend: Callable[..., tuple[Tensor, ...]] = attention,
) -> Tensor:
    """Attention on qkv [B, H, W, 3, heads, D] in windows that tile the grid, so that there is no padding;
    returns [B, H, W, C]. A sequence is a grid of one row."""
    if window != qkv.shape[1:3]:
        return from_windows(
            attend(*to_windows(qkv, window), scale, rounded=rounded)[0], window, *qkv.shape[1:3]
        )
    mixed = attend(*qkv.flatten(1, 2).permute(2, 0, 3, 1, 4), scale, rounded=rounded)[0]
    return mixed.transpose(1, 2).flatten(2).unflatten(1, window)


def norm_attention(
    x: Tensor,
    norm: Norm,
    weight: Weight,
    bias: Tensor,
    heads: int,
    window: int,
    scale: float,
    pooled: bool,
    steps: tuple[Callable[..., Tensor], Callable[..., Tensor]] = (norm_linear, window_attention),
) -> Tensor:
    """`norm_linear` of x [B, H, W, K] to qkv, then `window_attention` in square windows that fit the grid."""
    qkv = steps[0](x, norm, weight, bias).unflatten(3, (3, heads, -1))
    return steps[1](qkv, (window, window), scale, bias.new_zeros(len(bias) // 3), pooled=pooled)
