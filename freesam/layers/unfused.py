"""The less fused paths, for the parts of a block that no kernel fuses."""

import copy
from typing import Any

from torch import Tensor, nn

from freesam.kernels.operands import Norm
from freesam.layers.base import Layer, freeze, norm_of
from freesam.layers.linear import Linear


class InFp32(Layer):
    """A copy of another library's small module, such as a norm, run in fp32 whatever its input's dtype."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = copy.deepcopy(module).float()
        for part in self.module.modules():
            freeze(part)

    def forward(self, x: Tensor) -> Tensor:
        return self.module(x.float()).to(x.dtype)


def as_norm(part: nn.Module | None) -> Norm | None:
    """What a kernel can run in place of this part, if it is an `InFp32` of a LayerNorm or an RMSNorm."""
    module: Any = part.module if isinstance(part, InFp32) else None
    if type(module) not in (nn.LayerNorm, nn.RMSNorm):
        return None
    return None if any(x is None for x in (module.eps, *module._parameters.values())) else norm_of(module)


class Gated(nn.Module):
    """The activation of the first half of the channels, times the second half: SwiGLU and similar."""

    def __init__(self, activation: nn.Module) -> None:
        super().__init__()
        self.activation = activation

    def forward(self, x: Tensor) -> Tensor:
        gate, value = x.chunk(2, -1)
        return self.activation(gate) * value


class UnfusedMlp(Layer):
    """Two of our linear layers, with an activation or a norm between them that no kernel has."""

    def __init__(self, lin1: Linear, between: nn.Module, lin2: Linear) -> None:
        super().__init__()
        self.lin1, self.between, self.lin2 = lin1, between, lin2

    def forward(self, x: Tensor, *, norm: Norm | None = None, residual: Tensor | None = None) -> Tensor:
        """`lin2(between(lin1(norm(x)))) + residual` for x [..., C]."""
        return self.lin2(self.between(self.lin1(x, norm=norm)), residual=residual)
