"""Torch's own fused operators in fp16, for accelerators that the Triton kernels do not run on."""

from freesam.kernels.aten.attention import grid_attention
from freesam.kernels.aten.linear import layer_norm, linear, linear_quantize, quantize
from freesam.kernels.reference import attention, conv_norm, int8_product

__all__ = [
    "attention",
    "conv_norm",
    "grid_attention",
    "int8_product",
    "layer_norm",
    "linear",
    "linear_quantize",
    "quantize",
]
