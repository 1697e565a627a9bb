"""The reference version of every kernel, in plain torch: the specification, fallback and test oracle."""

from freesam.kernels.reference.attention import (
    attention,
    grid_attention,
    norm_attention,
    tiled_attention,
    window_attention,
)
from freesam.kernels.reference.linear import int8_matmul, linear, linear_quantize, mlp, norm_linear, stem
from freesam.kernels.reference.norm import conv_norm, layer_norm
from freesam.kernels.reference.quantize import quantize

__all__ = [
    "attention",
    "conv_norm",
    "grid_attention",
    "int8_matmul",
    "layer_norm",
    "linear",
    "linear_quantize",
    "mlp",
    "norm_attention",
    "norm_linear",
    "quantize",
    "stem",
    "tiled_attention",
    "window_attention",
]
