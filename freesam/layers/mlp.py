"""A transformer block's MLP."""

from torch import Tensor

from freesam.kernels import dispatch
from freesam.kernels.checks import refuse_gradient
from freesam.kernels.operands import Norm
from freesam.layers.base import Layer
from freesam.layers.linear import Int8Linear, Linear


class FusedMlp(Layer):
    """Linear, GELU, linear. In int8 the hidden activations never exist in floating point."""

    def __init__(self, lin1: Linear, lin2: Linear) -> None:
        super().__init__()
        self.lin1, self.lin2 = lin1, lin2

    def forward(self, x: Tensor, *, norm: Norm | None = None, residual: Tensor | None = None) -> Tensor:
        """`lin2(gelu(lin1(norm(x)))) + residual` for x [..., C]."""
        first, second = self.lin1, self.lin2
        watched = any(layer._forward_hooks or layer._forward_pre_hooks for layer in (first, second))
        if watched or not (isinstance(first, Int8Linear) and isinstance(second, Int8Linear)):
            return second(first(x, norm=norm, gelu=True), residual=residual)
        refuse_gradient("the input", x)
        kernels = dispatch.backend(x.device)
        rows = first.operand(x.reshape(-1, first.in_features), norm)
        hidden = kernels.linear_quantize(rows, first.matrix(), first.matmul_bias(), second.smoothing)
        if residual is not None:
            residual = residual.reshape(-1, second.out_features)
        y = kernels.linear(hidden, second.matrix(), second.matmul_bias(), dtype=x.dtype, residual=residual)
        return y.view(*x.shape[:-1], second.out_features)
