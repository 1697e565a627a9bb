"""Torch's own fused operators in fp16, for accelerators that the Triton kernels do not run on."""

import torch

from freesam.kernels.aten import attention, linear
from freesam.kernels.backend import Backend


class Aten(Backend):
    name = "torch"
    prefers_sdpa = True
    int8_activations = torch.float16

    # `quantize` does not round here, so these three exchange `Unrounded` in place of `Quantized`.
    quantize = staticmethod(linear.quantize)  # type: ignore[assignment]
    linear_quantize = staticmethod(linear.linear_quantize)  # type: ignore[assignment]
    layer_norm = staticmethod(linear.layer_norm)
    linear = staticmethod(linear.linear)  # type: ignore[assignment]
    grid_attention = staticmethod(attention.grid_attention)
    window_attention = staticmethod(attention.window_attention)
    tiled_attention = staticmethod(attention.tiled_attention)
    memory_attention = staticmethod(attention.memory_attention)

    def describe(self, device: torch.device) -> list[tuple[str, str]]:
        return [("precision", "int8 weights are widened to fp16 for each matmul")]
