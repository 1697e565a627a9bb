"""Attention over a grid of tokens, with SAM's decomposed relative positions."""

import torch
from torch import Tensor

from freesam.kernels import dispatch
from freesam.kernels.operands import Norm, Positions
from freesam.layers.base import Layer, frozen
from freesam.layers.linear import Int8Linear, Linear


class FusedRelAttention(Layer):
    """Takes the whole grid: the kernel cuts it into windows of the size that the tables are made for."""

    def __init__(self, qkv: Linear, proj: Linear, rel_pos_h: Tensor, rel_pos_w: Tensor, scale: float) -> None:
        super().__init__()
        self.qkv, self.proj, self.scale = qkv, proj, scale
        self.rel_pos_h, self.rel_pos_w = frozen(rel_pos_h), frozen(rel_pos_w)
        self.num_heads = proj.in_features // rel_pos_h.shape[1]

    def _positions(self, qkv: Tensor) -> Positions:
        high, wide, dtype = self.rel_pos_h, self.rel_pos_w, qkv.dtype
        return self.derived(dtype, lambda: Positions(high.data.to(dtype), wide.data.to(dtype)), high, wide)

    def _bias_of_queries_only(self) -> Tensor:
        """qkv's bias less what a padding token's k and v would be: see `reference.grid_attention`."""
        whole, bias, width = self.qkv.product_bias(), self.qkv.bias, self.proj.in_features
        return self.derived("bias", lambda: torch.cat([whole[:width], (whole - bias)[width:]]), whole, bias)

    def _project(self, x: Tensor, norm: Norm | None) -> Tensor:
        """x [B, H, W, C] to the kernel's [B, H, W, 3, heads, D]."""
        qkv = self.qkv(x, norm=norm, product_bias=self._bias_of_queries_only())
        return qkv.unflatten(3, (3, self.num_heads, -1))

    def forward(self, x: Tensor, *, norm: Norm | None = None, residual: Tensor | None = None) -> Tensor:
        """`attention(norm(x)) + residual` for x [B, H, W, C]."""
        qkv = self._project(x, norm)
        mixed = dispatch.backend(x.device).grid_attention(
            qkv,
            self._positions(qkv),
            self.scale,
            self.qkv.bias.detach()[2 * self.proj.in_features :],
            rounded=isinstance(self.qkv, Int8Linear),
        )
        return self.proj(mixed, residual=residual)

    def extra_repr(self) -> str:
        return f"heads={self.num_heads}, window={Positions(self.rel_pos_h, self.rel_pos_w).window}"
