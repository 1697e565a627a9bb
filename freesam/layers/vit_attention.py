"""Attention as models other than the released SAM need it: over a sequence, and over grids of any size."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from freesam.errors import FreesamError
from freesam.kernels import aten, dispatch
from freesam.kernels.operands import Norm, Positions
from freesam.layers.attention import FusedRelAttention
from freesam.layers.base import Layer
from freesam.layers.linear import Int8Linear, Linear


class FusedAttention(Layer):
    """Every token sees every other. A norm of q, of k or of the mixed heads runs between the kernels."""

    def __init__(
        self,
        qkv: Linear,
        proj: Linear,
        num_heads: int,
        scale: float,
        q_norm: nn.Module | None = None,
        k_norm: nn.Module | None = None,
        out_norm: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.qkv, self.proj, self.num_heads, self.scale = qkv, proj, num_heads, scale
        self.q_norm, self.k_norm, self.out_norm = q_norm, k_norm, out_norm

    def forward(
        self,
        x: Tensor,
        *,
        norm: Norm | None = None,
        residual: Tensor | None = None,
        mask: Tensor | None = None,
        causal: bool = False,
    ) -> Tensor:
        """`attention(norm(x)) + residual` for x [B, N, C]. `mask` is as torch's own attention takes it."""
        q, k, v = self.qkv(x, norm=norm).unflatten(2, (3, self.num_heads, -1)).permute(2, 0, 3, 1, 4).unbind()
        if self.q_norm is not None:
            q = self.q_norm(q)
        if self.k_norm is not None:
            k = self.k_norm(k)
        if mask is not None and causal:
            raise FreesamError("give an attention mask or is_causal, not both")
        kernels = dispatch.backend(x.device)
        if mask is None and kernels is not aten:  # whose `attention` is slow, for the log-sum-exp's sake
            rounded = isinstance(self.qkv, Int8Linear)
            mixed, _ = kernels.attention(q, k, v, self.scale, causal=causal, rounded=rounded)
        else:
            if mask is not None and mask.is_floating_point() and mask.dtype != q.dtype:
                # Another dtype's lowest value must not turn into -inf, which makes NaN of a whole masked row.
                mask = mask.to(q.dtype).clamp_min(torch.finfo(q.dtype).min)
            mixed = F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, scale=self.scale)
        mixed = mixed.transpose(1, 2).flatten(2)
        if self.out_norm is not None:
            mixed = self.out_norm(mixed)
        return self.proj(mixed, residual=residual)

    def extra_repr(self) -> str:
        return f"heads={self.num_heads}"


def _stretched(table: Tensor, side: int) -> Tensor:
    if len(table) == 2 * side - 1:
        return table.detach()
    return F.interpolate(table.T[None], size=2 * side - 1, mode="linear")[0].T.contiguous()


class FusedGridAttention(FusedRelAttention):
    """SAM's attention with the tables stretched, as SAM does, to the window or (for 0) to the grid."""

    def __init__(
        self,
        qkv: Linear,
        proj: Linear,
        tables: tuple[Tensor, Tensor],
        scale: float,
        window_size: int,
        q_norm: nn.Module | None = None,
        k_norm: nn.Module | None = None,
    ) -> None:
        super().__init__(qkv, proj, *tables, scale)
        self.window_size, self.q_norm, self.k_norm = window_size, q_norm, k_norm

    def _positions(self, qkv: Tensor) -> Positions:
        high, wide = (self.window_size,) * 2 if self.window_size else qkv.shape[1:3]
        tables = self.rel_pos_h, self.rel_pos_w
        return self.derived(
            (qkv.dtype, high, wide),
            lambda: Positions(
                _stretched(tables[0], high).to(qkv.dtype), _stretched(tables[1], wide).to(qkv.dtype)
            ),
            *tables,
        )

    def _project(self, x: Tensor, norm: Norm | None) -> Tensor:
        qkv = super()._project(x, norm)
        q, k, _ = qkv.unbind(3)
        if self.q_norm is not None:
            q.copy_(self.q_norm(q))
        if self.k_norm is not None:
            # The kernel takes keys less a padding token's key, which is here the norm of the bias.
            bias = self.qkv.bias.view(qkv.shape[3:])[1]
            k.copy_(self.k_norm(k + bias) - self.k_norm(bias))
        return qkv

    def extra_repr(self) -> str:
        return f"heads={self.num_heads}, window_size={self.window_size}"
