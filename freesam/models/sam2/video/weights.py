"""Reading the video parts' tensors, which have Meta's names, as the kernels' operands."""

from typing import Any

import torch
from torch import Tensor

from freesam.errors import FreesamError
from freesam.kernels import dispatch
from freesam.kernels.operands import GELU, Norm, Weight

WIDTH = 256  # of the image features
MEMORY_WIDTH = 64


class Weights:
    """The tensors whose names start with a prefix. Matrices come in `dtype`, and vectors in fp32."""

    def __init__(self, tensors: dict[str, Tensor], dtype: torch.dtype, prefix: str = "") -> None:
        self.tensors, self.dtype, self.prefix = tensors, dtype, prefix

    def __truediv__(self, name: object) -> "Weights":
        return Weights(self.tensors, self.dtype, f"{self.prefix}{name}.")

    def __contains__(self, name: str) -> bool:
        return any(key.startswith(self.prefix + name) for key in self.tensors)

    def tensor(self, name: str, *shape: int) -> Tensor:
        found = self.tensors.get(name := self.prefix + name)
        if found is None:
            raise FreesamError(f"this SAM 2 cannot track: its checkpoint has no {name}")
        if found.shape != shape:
            raise FreesamError(f"this SAM 2 cannot track: its {name} is {tuple(found.shape)}, not {shape}")
        return found.detach().float()

    def affine(self, *shape: int) -> tuple[Tensor, Tensor]:
        """The weight, which has this shape, and the bias, both in fp32."""
        return self.tensor("weight", *shape), self.tensor("bias", shape[0])

    def linear(self, *shape: int) -> tuple[Weight, Tensor]:
        return self.operands(*self.affine(*shape))

    def operands(self, matrix: Tensor, bias: Tensor) -> tuple[Weight, Tensor]:
        return Weight(matrix.flatten(1).to(self.dtype).contiguous()), bias.contiguous()

    def norm(self, width: int, eps: float) -> Norm:
        return Norm(*self.affine(width), eps)


def composed(first: tuple[Tensor, Tensor], second: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """Two linear layers as one. Sums, since a matmul would follow the process's TF32 setting."""
    matrix = torch.cat([(rows[:, :, None] * first[0]).sum(1) for rows in second[0].split(16)])
    return matrix, (second[0] * first[1]).sum(1) + second[1]


def feed_forward(
    x: Tensor, norm: Norm, first: Any, second: Any, residual: Tensor, relu: bool = False
) -> Tensor:
    """`residual + second(gelu(first(norm(x))))` for rows [M, K]: one kernel, where the backend has it."""
    kernels = dispatch.backend(x.device)
    if kernels.is_narrow(x.dtype, x.dtype, x.shape[1]):
        return kernels.mlp(x, norm, *first, *second, relu=relu, residual=residual)
    activation = None if relu else GELU
    hidden = kernels.linear(kernels.layer_norm(x, norm), *first, dtype=x.dtype, activation=activation)
    return kernels.linear(hidden.relu_() if relu else hidden, *second, dtype=x.dtype, residual=residual)
