"""A transformer block's MLP."""

from typing import Any

import torch
from torch import Tensor, nn

from freesam.kernels import dispatch
from freesam.kernels.backend import Backend
from freesam.kernels.checks import refuse_gradient
from freesam.kernels.operands import GELU, Activation, Norm
from freesam.layers.base import Layer, freeze, is_hooked, norm_of
from freesam.layers.linear import Int8Linear, Linear


class FusedMlp(Layer):
    """Linear, activation, linear. In int8 or on narrow rows, the hidden floats never reach memory.

    hidden_norm: a LayerNorm or an RMSNorm after the activation. It needs those floats.
    """

    activation = GELU  # in a pickle from version 0.1.0

    def __init__(
        self, lin1: Linear, lin2: Linear, activation: Activation = GELU, hidden_norm: nn.Module | None = None
    ) -> None:
        super().__init__()
        self.lin1, self.lin2, self.activation = lin1, lin2, activation
        self.hidden_norm = None if hidden_norm is None else freeze(hidden_norm)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.hidden_norm = getattr(self, "hidden_norm", None)

    def forward(self, x: Tensor, *, norm: Norm | None = None, residual: Tensor | None = None) -> Tensor:
        """`lin2(activation(lin1(norm(x)))) + residual` for x [..., C]."""
        first, second = self.lin1, self.lin2
        refuse_gradient("the input", x)
        kernels = dispatch.backend(x.device)
        watched = is_hooked(first) or is_hooked(second)
        usual = not watched and residual is x and self.is_narrow(kernels, x.dtype)
        if usual and norm is not None and norm.bias is not None:
            return kernels.mlp(x, norm, first.matrix(), first.bias, second.matrix(), second.bias)
        if watched or not self.requantizes:
            inner = None if self.hidden_norm is None else norm_of(self.hidden_norm)
            return second(first(x, norm=norm, activation=self.activation), norm=inner, residual=residual)
        assert isinstance(second, Int8Linear)
        rows = first.operand(x.reshape(-1, first.in_features), norm)
        hidden = kernels.linear_quantize(
            rows, first.matrix(), first.matmul_bias(), second.smoothing, activation=self.activation
        )
        if residual is not None:
            residual = residual.reshape(-1, second.out_features)
        y = kernels.linear(hidden, second.matrix(), second.matmul_bias(), dtype=x.dtype, residual=residual)
        return y.view(*x.shape[:-1], second.out_features)

    @property
    def requantizes(self) -> bool:
        """Whether lin1's kernel gives lin2's int8 input."""
        return self.hidden_norm is None and all(isinstance(x, Int8Linear) for x in (self.lin1, self.lin2))

    def is_narrow(self, kernels: Backend, dtype: torch.dtype) -> bool:
        """Whether one kernel can run all of it."""
        is_plain = self.activation == GELU and self.hidden_norm is None
        is_alike = self.lin2.weight.dtype == self.lin1.weight.dtype
        return is_plain and is_alike and self.lin1.is_narrow(kernels, dtype)
