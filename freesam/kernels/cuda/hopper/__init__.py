"""Gluon kernels for sm_90 (H100, H200). A shape that one is not built for goes to its portable twin."""

import torch

from freesam.kernels.cuda import attention, conv_norm, int8_product, launch, layer_norm
from freesam.kernels.cuda.hopper.grids import grid_attention
from freesam.kernels.cuda.hopper.norm import quantize
from freesam.kernels.cuda.hopper.product import GROUP, linear, linear_quantize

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


def describe(device: torch.device) -> list[tuple[str, str]]:
    return [
        (
            "kernels",
            "Triton's Gluon, written for sm_90; shapes that they are not built for take the portable ones",
        ),
        *launch.describe(device),
    ]
