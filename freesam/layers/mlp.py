"""A transformer block's MLP."""

import torch
from torch import Tensor

from freesam.kernels import dispatch
from freesam.kernels.backend import Backend
from freesam.kernels.checks import refuse_gradient
from freesam.kernels.operands import Norm
from freesam.layers.base import Layer, is_hooked
from freesam.layers.linear import Int8Linear, Linear


class FusedMlp(Layer):
    """Linear, GELU, linear. In int8 or on narrow rows, the hidden floats never reach memory."""

    def __init__(self, lin1: Linear, lin2: Linear) -> None:
        super().__init__()
        self.lin1, self.lin2 = lin1, lin2

    def forward(self, x: Tensor, *, norm: Norm | None = None, residual: Tensor | None = None) -> Tensor:
        """`lin2(gelu(lin1(norm(x)))) + residual` for x [..., C]."""
        first, second = self.lin1, self.lin2
        refuse_gradient("the input", x)
        kernels = dispatch.backend(x.device)
        watched = is_hooked(first) or is_hooked(second)
        if not watched and norm is not None and residual is x and self.is_narrow(kernels, x.dtype):
            return kernels.mlp(x, norm, first.matrix(), first.bias, second.matrix(), second.bias)
        if watched or not (isinstance(first, Int8Linear) and isinstance(second, Int8Linear)):
            return second(first(x, norm=norm, gelu=True), residual=residual)
        rows = first.operand(x.reshape(-1, first.in_features), norm)
        hidden = kernels.linear_quantize(rows, first.matrix(), first.matmul_bias(), second.smoothing)
        if residual is not None:
            residual = residual.reshape(-1, second.out_features)
        y = kernels.linear(hidden, second.matrix(), second.matmul_bias(), dtype=x.dtype, residual=residual)
        return y.view(*x.shape[:-1], second.out_features)

    def is_narrow(self, kernels: Backend, dtype: torch.dtype) -> bool:
        """Whether one kernel can run all of it."""
        return self.lin1.is_narrow(kernels, dtype) and self.lin2.weight.dtype == self.lin1.weight.dtype
