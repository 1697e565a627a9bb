"""Gluon kernels for sm_90 (H100, H200). A shape that one is not built for goes to the portable kernel."""

import torch

from freesam.kernels.backend import Shape
from freesam.kernels.cuda import Portable
from freesam.kernels.cuda.hopper import grids, matmul, mlp, norm, patches, shapes
from freesam.kernels.cuda.hopper.decoder import operands, to_image, to_tokens, upscaling


class Hopper(Portable):
    name = "Hopper"
    PATCH = patches.SIDE
    SMALL = 576

    quantize = staticmethod(norm.quantize)
    linear = staticmethod(matmul.linear)
    linear_quantize = staticmethod(matmul.linear_quantize)
    group_for = staticmethod(matmul.group_for)
    mlp = staticmethod(mlp.mlp)
    norm_attention = staticmethod(patches.norm_attention)
    grid_attention = staticmethod(grids.grid_attention)
    window_attention = staticmethod(grids.window_attention)
    tiled_attention = staticmethod(grids.tiled_attention)

    attend_to_image = staticmethod(to_image.attend_to_image)
    attend_to_tokens = staticmethod(to_tokens.attend_to_tokens)
    upscale = staticmethod(upscaling.upscale)

    def explain(self, kernel: str, shape: Shape | None = None) -> str:
        if shape is None or kernel not in vars(Hopper) or kernel in self.failures:
            return super().explain(kernel, shape)
        if kernel == "attend_to_tokens":  # which stands for the decoder
            if operands.suits(tokens=shape.outputs, width=shape.inputs):
                return f"{self.name} and Triton; a prompt of over 8 tokens gets one slower kernel"
            return f"{Portable.name}: the Hopper kernels need 256 channels and a multiple of 128 image tokens"
        if kernel == "window_attention" and not shapes.has_large_windows(shape):
            return Portable.name  # one kernel serves every GPU
        reason = shapes.unsupported_reason(kernel, shape)
        if reason is None:
            return self.name
        portable = super().explain(kernel, shape)
        return f"{portable}: {reason}" if portable == Portable.name else portable

    def describe(self, device: torch.device) -> list[tuple[str, str]]:
        text = "Gluon, written for Hopper (sm_90); `freesam info --model` shows which layers get them"
        return [("kernels", text), *super().describe(device)]
