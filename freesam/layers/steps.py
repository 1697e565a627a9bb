"""The steps of a block and the kernel that each one gets, for `explain`. Nothing is run."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import nn

from freesam.kernels.backend import Backend, Shape
from freesam.kernels.operands import GELU, Activation, width_after
from freesam.layers.attention import FusedAttention
from freesam.layers.block import FusedBlock
from freesam.layers.linear import Int8Linear, Linear, precision_of
from freesam.layers.mlp import FusedMlp
from freesam.layers.unfused import UnfusedMlp, as_norm

_ACTIVATIONS = {"gelu": "GELU", "tanh_gelu": "tanh GELU", "quick_gelu": "quick GELU", "silu": "SiLU"}


class Step(NamedTuple):
    layer: str  # its name within the block
    step: str
    kernel: str


@dataclass
class BlockSteps:
    block: FusedBlock
    kernels: Backend
    between: torch.dtype | None  # the dtype that passes between layers, or None for that of their weights

    def __iter__(self) -> Iterator[Step]:
        attention, mlp, shortcut = self.block.attn, self.block.mlp, self.block.proj
        if isinstance(attention, FusedAttention):
            yield from self._attention(attention)
        if isinstance(mlp, FusedMlp):
            yield from self._fused_mlp(mlp)
        elif isinstance(mlp, UnfusedMlp):
            yield from self._matmul("mlp.lin1", mlp.lin1)
            yield Step("mlp.between", "activation", "torch: no kernel has this activation or norm")
            yield from self._matmul("mlp.lin2", mlp.lin2)
        if isinstance(shortcut, Linear):
            yield from self._norm_and_matmul("proj", shortcut)

    def _rows(self, layer: Linear) -> torch.dtype:
        return self.between or layer.weight.dtype

    @property
    def _has_layer_norms(self) -> bool:
        """The kernels for narrow rows have no RMSNorm."""
        return not isinstance(self.block.norm1, nn.RMSNorm)

    def _attention(self, layer: FusedAttention) -> Iterator[Step]:
        qkv, kernels = layer.qkv, self.kernels
        if self._has_layer_norms and layer.is_fused(kernels, self._rows(qkv)):
            kernel = kernels.explain(
                "norm_attention", Shape(qkv.weight.dtype, layer.head_size, qkv.in_features)
            )
            yield Step("attn", "window attention", kernel)
            yield Step("attn.qkv", f"{precision_of(qkv)} norm and matmul", kernel)
        else:
            yield self._attention_kernel(layer)
            yield from self._qkv(layer)
        if layer.out_norm is not None and as_norm(layer.out_norm) is None:
            yield Step("attn.out_norm", "norm", "torch: no kernel has this norm")
        yield from self._matmul("attn.proj", layer.widened_proj(kernels, self._rows(qkv)) or layer.proj)

    def _attention_kernel(self, layer: FusedAttention) -> Step:
        shape = Shape(layer.qkv.weight.dtype, layer.head_size, whole_grid=not layer.window_size)
        if layer.takes_sequences:
            kernel = "tiled_attention" if layer.fuses_query_key(layer.rotary_tables) else "attention"
            return Step("attn", "attention", self.kernels.explain(kernel, shape))
        if layer.turns is not None:
            kernel = "tiled_attention"
        else:
            kernel = "window_attention" if layer.rel_pos_h is None else "grid_attention"
        step = "window attention" if layer.window_size else "global attention"
        shape = shape._replace(window=layer.window(), pooled=layer.pooled)
        return Step("attn", step, self.kernels.explain(kernel, shape))

    def _qkv(self, layer: FusedAttention) -> Iterator[Step]:
        is_normed = layer.q_norm is not None or layer.k_norm is not None
        is_turned = layer.rotary_tables > 0 or layer.turns is not None
        after = ", ".join(["q/k norms"] * is_normed + ["rotary positions"] * is_turned)
        is_fused = layer.fuses_query_key(layer.rotary_tables) if layer.takes_sequences else not is_normed
        if after and is_fused:
            yield from self._matmul("attn.qkv", layer.qkv, after, head=layer.head_size)
            return
        yield from self._norm_and_matmul("attn.qkv", layer.qkv)
        if after:
            needs = "standard norms over a sequence, and the same positions for every head"
            yield Step("attn", after, f"torch: the kernels need {needs}")

    def _fused_mlp(self, mlp: FusedMlp) -> Iterator[Step]:
        first, activation = mlp.lin1, mlp.activation
        if self._has_layer_norms and mlp.is_narrow(self.kernels, self._rows(first)):
            kernel = self.kernels.explain(
                "mlp", Shape(first.weight.dtype, first.in_features, first.out_features)
            )
            yield from (Step(name, f"{precision_of(first)} MLP", kernel) for name in ("mlp.lin1", "mlp.lin2"))
            return
        after = "" if activation == GELU else "gated " * activation.gated + _ACTIVATIONS[activation.name]
        kernel = "linear_quantize" if mlp.requantizes else "linear"
        yield from self._matmul("mlp.lin1", first, after, kernel=kernel, activation=activation)
        yield from self._matmul("mlp.lin2", mlp.lin2, quantizes=not mlp.requantizes)

    def _norm_and_matmul(self, name: str, layer: Linear) -> Iterator[Step]:
        if self._has_layer_norms and layer.is_narrow(self.kernels, self._rows(layer)):
            yield Step(name, f"{precision_of(layer)} norm and matmul", self.kernels.explain("norm_linear"))
        else:
            yield from self._matmul(name, layer)

    def _matmul(
        self,
        name: str,
        layer: Linear,
        after: str = "",
        *,
        kernel: str = "linear",
        activation: Activation | None = None,
        head: int = 0,
        quantizes: bool = True,
    ) -> Iterator[Step]:
        """after: what its epilogue does that SAM's do not. quantizes: unless its input is int8 already."""
        if quantizes and isinstance(layer, Int8Linear):
            yield Step(
                name, "quantize", self.kernels.explain("quantize", Shape(torch.int8, layer.in_features))
            )
        outputs = width_after(activation, layer.out_features)
        shape = Shape(layer.weight.dtype, layer.weight.shape[1], outputs, rows=self.between, head=head)
        step = f"{precision_of(layer)} matmul" + (f", {after}" if after else "")
        yield Step(name, step, self.kernels.explain(kernel, shape))
