"""Linear layers that fuse the norm before them, and the activation, residual or q/k steps after them."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from freesam.kernels import dispatch
from freesam.kernels.backend import Backend
from freesam.kernels.checks import refuse_gradient
from freesam.kernels.operands import Activation, Norm, Quantized, QueryKey, Smoothing, Weight
from freesam.kernels.reference.linear import max_pooled
from freesam.kernels.reference.quantize import rotate
from freesam.layers.base import Layer, frozen

WEIGHT_DTYPES = {"int8": torch.int8, "fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}


class Linear(Layer):
    """What the floating-point and the int8 layer have in common."""

    weight: Tensor

    def __init__(self, in_features: int, bias: Tensor) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, len(bias)
        self.bias = frozen(bias)

    def matrix(self) -> Weight:
        raise NotImplementedError

    def operand(self, rows: Tensor, norm: Norm | None) -> Tensor | Quantized:
        """The matmul's left operand, made from rows [M, in_features]."""
        raise NotImplementedError

    def matmul_bias(self) -> Tensor:
        """What is added to the matmul of `operand` and `matrix`."""
        return self.bias

    def forward(
        self,
        x: Tensor,
        *,
        norm: Norm | None = None,
        activation: Activation | None = None,
        residual: Tensor | None = None,
        matmul_bias: Tensor | None = None,
        pooled: bool = False,
        query_key: QueryKey | None = None,
    ) -> Tensor:
        """`activation(linear(norm(x))) + residual` for x [..., in_features], in x's dtype.

        pooled: for x [B, H, W, in_features], whether to give each 2 x 2 patch's maximum.
        query_key: for a qkv layer, what happens to the heads of q and k.
        """
        refuse_gradient("the input", x)
        kernels, bias = dispatch.backend(x.device), self.matmul_bias() if matmul_bias is None else matmul_bias
        bare = activation is None and residual is None and query_key is None
        if norm is not None and norm.bias is not None and bare and self.is_narrow(kernels, x.dtype):
            return kernels.norm_linear(x, norm, self.matrix(), bias, pooled=pooled)
        y = kernels.linear(
            self.operand(x.reshape(-1, self.in_features), norm),
            self.matrix(),
            bias,
            dtype=x.dtype,
            activation=activation,
            residual=None if residual is None else residual.reshape(-1, self.out_features),
            query_key=query_key,
        )
        y = y.view(*x.shape[:-1], y.shape[1])
        return max_pooled(y) if pooled else y

    def is_narrow(self, kernels: Backend, dtype: torch.dtype) -> bool:
        """Whether the kernels can keep whole rows of this dtype on the chip, and so fuse more."""
        return kernels.is_narrow(self.weight.dtype, dtype, self.in_features)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, weight={self.weight.dtype}"


class FloatLinear(Linear):
    """A matrix in fp16, bf16 or fp32. Accumulation is in fp32."""

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype = torch.float32) -> None:
        super().__init__(weight.shape[1], weight.new_zeros(len(weight)) if bias is None else bias)
        self.weight = frozen(weight, dtype)

    def matrix(self) -> Weight:
        return self.derived("matrix", lambda: Weight(self.weight.detach()), self.weight)

    def operand(self, rows: Tensor, norm: Norm | None) -> Tensor:
        kernels = dispatch.backend(rows.device)
        if norm is not None:
            rows = kernels.layer_norm(rows, norm)
        return rows if self.is_narrow(kernels, rows.dtype) else rows.to(self.weight.dtype)


class Int8Linear(Linear):
    """Int8 weights and activations, with outlier channels smoothed and rotated away rather than clipped.

    With R the rotation, `y = round((x * gain + offset) @ R) @ (weight * scales).T + shift + bias`, where
    `shift` is the float weights times the mean that `offset` subtracts.
    """

    scales: Tensor
    gain: Tensor
    offset: Tensor
    shift: Tensor

    def __init__(
        self, weight: Tensor, scales: Tensor, smoothing: Smoothing, shift: Tensor, bias: Tensor
    ) -> None:
        super().__init__(len(smoothing.gain), bias)
        for name, tensor in {
            "weight": weight,
            "scales": scales,
            **smoothing._asdict(),
            "shift": shift,
        }.items():
            self.register_buffer(name, tensor.contiguous())

    @property
    def smoothing(self) -> Smoothing:
        return Smoothing(self.gain, self.offset)

    def matrix(self) -> Weight:
        sources = self.weight, self.scales, self.gain, self.offset  # a backend may pack the smoothing too
        return self.derived("matrix", lambda: Weight(self.weight, self.scales), *sources)

    def operand(self, rows: Tensor, norm: Norm | None) -> Quantized:
        return dispatch.backend(rows.device).quantize(rows, self.smoothing, norm)

    def matmul_bias(self) -> Tensor:
        return self.derived("bias", lambda: self.bias + self.shift, self.bias, self.shift)

    def widened(self, dtype: torch.dtype) -> FloatLinear:
        """The same rounded weights as floats, with the smoothing and the rotation folded in."""

        def make() -> FloatLinear:
            matrix = rotate(self.weight.float())[:, : self.in_features] * self.scales[:, None]
            return FloatLinear(matrix * self.gain, self.matmul_bias() + (matrix * self.offset).sum(1), dtype)

        return self.derived(dtype, make, self.bias, *self.buffers())


def swap_linears(module: nn.Module, replace: Callable[[FloatLinear], Linear]) -> None:
    for name, layer in list(module.named_modules()):
        if isinstance(layer, FloatLinear):
            module.set_submodule(name, replace(layer))


def cast_linears(module: nn.Module, precision: str) -> None:
    """precision: a floating-point one."""
    swap_linears(module, lambda layer: FloatLinear(layer.weight, layer.bias, WEIGHT_DTYPES[precision]))


def precision_of(module: nn.Module) -> str:
    """The precision of its lowest-precision linear layer."""
    held = {layer.weight.dtype for layer in module.modules() if isinstance(layer, Linear | nn.Linear)}
    return next((name for name, dtype in WEIGHT_DTYPES.items() if dtype in held), "fp32")
