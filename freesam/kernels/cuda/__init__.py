"""Triton kernels for NVIDIA GPUs from sm_80 on. Each function's contract is its twin's in `reference`."""

from freesam.kernels.cuda.flash import attention
from freesam.kernels.cuda.launch import describe
from freesam.kernels.cuda.neck import conv_norm
from freesam.kernels.cuda.norm import layer_norm, quantize
from freesam.kernels.cuda.product import GROUP, int8_product, linear, linear_quantize
from freesam.kernels.cuda.windows import grid_attention

__all__ = [
    "GROUP",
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
