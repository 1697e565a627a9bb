"""The CPU back end: our own library in `native`, and for the rest, or without it, oneDNN through torch."""

from freesam.kernels.cpu.attention import attention, grid_attention
from freesam.kernels.cpu.int8 import int8_product
from freesam.kernels.cpu.linear import linear, linear_quantize
from freesam.kernels.cpu.norm import conv_norm
from freesam.kernels.cpu.quantize import quantize
from freesam.kernels.cpu.summary import describe
from freesam.kernels.reference import layer_norm

__all__ = [
    "attention",
    "conv_norm",
    "describe",
    "grid_attention",
    "int8_product",
    "layer_norm",
    "linear",
    "linear_quantize",
    "quantize",
]
