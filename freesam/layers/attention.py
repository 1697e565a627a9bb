"""Self-attention: over a sequence of tokens, or over a grid's windows, with or without relative positions."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from freesam.errors import FreesamError
from freesam.kernels import dispatch
from freesam.kernels.backend import Backend
from freesam.kernels.operands import Norm, Positions, QueryKey
from freesam.kernels.reference.query_key import adjust_, turned
from freesam.layers.base import Layer, frozen, is_hooked
from freesam.layers.linear import Int8Linear, Linear
from freesam.layers.rotary import Rotary, over_grid
from freesam.layers.unfused import as_norm


def stretched(table: Tensor, side: int) -> Tensor:
    """A table of relative positions for a window of this side, interpolated as SAM does."""
    if len(table) == 2 * side - 1:
        return table.detach()
    return F.interpolate(table.float().T[None], size=2 * side - 1, mode="linear")[0].T.contiguous()


class FusedAttention(Layer):
    """With position `tables` or a `window_size` it takes a grid [B, H, W, C], which the kernel cuts into
    windows. Otherwise it takes a sequence [B, N, C].

    window_size: 0 for the whole grid, and None for the size that the tables are made for.
    pooled: whether the queries are max-pooled 2 x 2, which halves the grid's side. Not with `tables`.
    turns: the cosines and sines [2, window's tokens, D] of rotary positions within a window. Nor these.
    q_norm, k_norm, out_norm: each an `InFp32`. Those that no kernel fuses run between the kernels.
    """

    pooled = False
    rotary_tables = 0  # for `explain`: the `Rotary.tables` that the model passes with a sequence
    rel_pos_h: Tensor | None
    rel_pos_w: Tensor | None
    turns: Tensor | None

    def __init__(
        self,
        qkv: Linear,
        proj: Linear,
        num_heads: int,
        scale: float,
        *,
        tables: tuple[Tensor, Tensor] | None = None,
        window_size: int | None = None,
        pooled: bool = False,
        turns: Tensor | None = None,
        q_norm: nn.Module | None = None,
        k_norm: nn.Module | None = None,
        out_norm: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.qkv, self.proj, self.num_heads, self.scale = qkv, proj, num_heads, scale
        self.rel_pos_h, self.rel_pos_w = (frozen(tables[0]), frozen(tables[1])) if tables else (None, None)
        self.window_size, self.q_norm, self.k_norm, self.out_norm = window_size, q_norm, k_norm, out_norm
        self.pooled, self.turns = pooled, None if turns is None else frozen(turns)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for name in ("rel_pos_h", "rel_pos_w", "window_size", "turns", "q_norm", "k_norm", "out_norm"):
            if not hasattr(self, name):  # in a pickle from version 0.1.0
                setattr(self, name, None)

    def forward(
        self,
        x: Tensor,
        *,
        norm: Norm | None = None,
        residual: Tensor | None = None,
        mask: Tensor | None = None,
        causal: bool = False,
        rotary: Rotary | None = None,
    ) -> Tensor:
        """`attention(norm(x)) + residual`. `mask` is as torch's own attention takes it."""
        kernels = dispatch.backend(x.device)
        if self.takes_sequences:
            mixed = self._over_sequence(x, norm, mask, causal, rotary)
        elif mask is not None or causal:
            raise FreesamError("attention over a grid takes no mask")
        elif self.turns is not None:
            mixed = self._over_turned_grid(x, norm, self.turns)
        elif norm is not None and norm.bias is not None and self.is_fused(kernels, x.dtype, x.shape[1:3]):
            operands = self.qkv.matrix(), self.qkv.bias, self.num_heads, self.window_size, self.scale
            mixed = kernels.norm_attention(x, norm, *operands, self.pooled)
        else:
            mixed = self._over_grid(x, norm)
        proj = self.widened_proj(kernels, x.dtype) or self.proj
        if (out_norm := as_norm(self.out_norm)) is None and self.out_norm is not None:
            mixed = self.out_norm(mixed)
        return proj(mixed, norm=out_norm, residual=residual)

    @property
    def head_size(self) -> int:
        return self.proj.in_features // self.num_heads

    @property
    def takes_sequences(self) -> bool:
        return self.rel_pos_h is None and self.window_size is None

    def fuses_query_key(self, rotary_tables: int) -> bool:
        """Whether the qkv matmul can do all that happens to a sequence's q and k."""
        if rotary_tables > 1:
            return False
        if self.q_norm is None and self.k_norm is None:
            return True
        q, k = as_norm(self.q_norm), as_norm(self.k_norm)
        return q is not None and k is not None and q.eps == k.eps and (q.bias is None) == (k.bias is None)

    def widened_proj(self, kernels: Backend, dtype: torch.dtype) -> Linear | None:
        """What runs in place of Hiera's small int8 projections, where quantizing costs more than it saves."""
        is_hieras = self.window_size is not None and self.rel_pos_h is None and self.turns is None
        proj, is_small = self.proj, self.proj.in_features <= kernels.SMALL and dtype.itemsize == 2
        if is_hieras and is_small and isinstance(proj, Int8Linear) and not is_hooked(proj):
            return proj.widened(dtype)
        return None

    def is_fused(self, kernels: Backend, dtype: torch.dtype, grid: Sequence[int] = ()) -> bool:
        """Whether one kernel can run the norm, qkv and the attention."""
        plain = all(part is None for part in (self.rel_pos_h, self.turns, self.q_norm, self.k_norm))
        if not (kernels.PATCH and self.window_size and plain and self.qkv.is_narrow(kernels, dtype)):
            return False
        fits = kernels.PATCH % self.window_size == 0 and all(side % kernels.PATCH == 0 for side in grid)
        return fits and not is_hooked(self.qkv)

    def _over_sequence(
        self, x: Tensor, norm: Norm | None, mask: Tensor | None, causal: bool, rotary: Rotary | None
    ) -> Tensor:
        angles = None if rotary is None else rotary.angles(x.shape[1])
        is_fused, query_key = self.fuses_query_key(0 if rotary is None else rotary.tables), None
        if is_fused and (angles is not None or self.q_norm is not None):
            query_key = QueryKey(self.head_size, self._head_norm(), angles)
        qkv = self.qkv(x, norm=norm, query_key=query_key).unflatten(2, (3, self.num_heads, -1))
        if is_fused and mask is None and not causal:
            return self._in_windows(qkv[:, None], (1, x.shape[1]))[:, 0]
        q, k, v = qkv.permute(2, 0, 3, 1, 4).unbind()
        if not is_fused:
            q, k = (y if own is None else own(y) for y, own in ((q, self.q_norm), (k, self.k_norm)))
            q, k = (y if angles is None else turned(y, angles) for y in (q, k))
        return self._attend(q, k, v, mask, causal).transpose(1, 2).flatten(2)

    def _head_norm(self) -> Norm | None:
        """q's and k's norms as one."""
        q, k = as_norm(self.q_norm), as_norm(self.k_norm)
        if q is None or k is None:
            return None
        parts = [part for part in (q.weight, k.weight, q.bias, k.bias) if part is not None]
        both = self.derived("head norm", lambda: torch.stack(parts), *parts)
        return Norm(both[:2], None if q.bias is None else both[2:], q.eps)

    def _in_windows(self, qkv: Tensor, window: tuple[int, int]) -> Tensor:
        rounded = isinstance(self.qkv, Int8Linear)
        return dispatch.backend(qkv.device).tiled_attention(qkv, window, self.scale, rounded=rounded)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool) -> Tensor:
        if mask is not None and causal:
            raise FreesamError("give an attention mask or is_causal, not both")
        kernels, rounded = dispatch.backend(q.device), isinstance(self.qkv, Int8Linear)
        if mask is None and not kernels.prefers_sdpa:
            mixed, _ = kernels.attention(q, k, v, self.scale, causal=causal, rounded=rounded)
        else:
            if mask is not None and mask.is_floating_point() and mask.dtype != q.dtype:
                # Another dtype's lowest value must not turn into -inf, which makes NaN of a whole masked row.
                mask = mask.to(q.dtype).clamp_min(torch.finfo(q.dtype).min)
            mixed = F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, scale=self.scale)
        return mixed

    def _over_grid(self, x: Tensor, norm: Norm | None) -> Tensor:
        # The kernel takes k and v minus the bias (a padding token's k and v): see `reference.grid_attention`.
        whole, bias, width = self.qkv.matmul_bias(), self.qkv.bias, self.proj.in_features
        of_q = self.derived("bias", lambda: torch.cat([whole[:width], (whole - bias)[width:]]), whole, bias)
        qkv = self.qkv(x, norm=norm, matmul_bias=of_q).unflatten(3, (3, self.num_heads, -1))
        if self.q_norm is not None:
            qkv[:, :, :, 0] = self.q_norm(qkv[:, :, :, 0])
        if self.k_norm is not None:
            padding = bias.view(qkv.shape[3:])[1]
            qkv[:, :, :, 1] = self.k_norm(qkv[:, :, :, 1] + padding) - self.k_norm(padding)
        (high, wide), dtype = x.shape[1:3] if self.window_size == 0 else self.window(), qkv.dtype
        kernels = dispatch.backend(x.device)
        rounded = self.qkv.weight.dtype.itemsize < dtype.itemsize
        of_v = bias.detach()[2 * width :]
        if self.rel_pos_h is None or self.rel_pos_w is None:
            return kernels.window_attention(
                qkv, (high, wide), self.scale, of_v, pooled=self.pooled, rounded=rounded
            )
        tables = self.rel_pos_h, self.rel_pos_w
        positions = self.derived(
            (dtype, high, wide),
            lambda: Positions(stretched(tables[0], high).to(dtype), stretched(tables[1], wide).to(dtype)),
            *tables,
        )
        return kernels.grid_attention(qkv, positions, self.scale, of_v, rounded=rounded)

    def _over_turned_grid(self, x: Tensor, norm: Norm | None, turns: Tensor) -> Tensor:
        """A padding token's key turns too, so the bias cannot be left out of k as in `_over_grid`."""
        (high, wide), bias = x.shape[1:3], self.qkv.bias
        window = (self.window_size,) * 2 if self.window_size else (high, wide)
        if window[0] * window[1] != turns.shape[1]:
            raise FreesamError(f"the rotary positions are for {turns.shape[1]} tokens, not {high} x {wide}")

        def turning(high: int, wide: int) -> QueryKey:
            angles = self.derived((high, wide), lambda: over_grid(turns, window, high, wide), turns)
            return QueryKey(self.head_size, angles=angles)

        qkv = self.qkv(x, norm=norm, query_key=turning(high, wide))
        whole = high + -high % window[0], wide + -wide % window[1]
        if whole != (high, wide):
            padding = self.derived(
                (x.dtype, *whole),
                lambda: adjust_(bias.repeat(whole[0] * whole[1], 1), turning(*whole)).to(x.dtype),
                *(bias, turns),
            )
            padded = padding.unflatten(0, whole).repeat(len(x), 1, 1, 1)
            padded[:, :high, :wide] = qkv
            qkv = padded
        return self._in_windows(qkv.unflatten(3, (3, self.num_heads, -1)), window)[:, :high, :wide]

    def window(self) -> tuple[int, int]:
        """Height and width. For the whole grid, those of the grid that the tables are made for, if any."""
        if self.window_size or self.rel_pos_h is None or self.rel_pos_w is None:
            return (self.window_size or 0,) * 2
        return Positions(self.rel_pos_h, self.rel_pos_w).window

    def extra_repr(self) -> str:
        return f"heads={self.num_heads}" + (f", window={self.window()}" if any(self.window()) else "")


FusedRelAttention = FusedAttention  # its name in pickles from version 0.1.0
