"""Triton kernels for NVIDIA GPUs from sm_80 on. Each has the contract of its namesake in `reference`."""

import torch

from freesam.kernels.backend import Backend, Shape
from freesam.kernels.cuda import (
    flash,
    launch,
    masks,
    matmul,
    narrow,
    neck,
    norm,
    plain_windows,
    query_key,
    regions,
    resize,
    windows,
)
from freesam.kernels.cuda.decoder import cross, tokens, upscaling
from freesam.kernels.cuda.memory import encoder, rotary
from freesam.kernels.cuda.memory.attention import memory_attention


class Portable(Backend):
    name = "Triton"
    uses_triton = True
    int8_activations = torch.float16
    NARROW = narrow.WIDEST

    quantize = staticmethod(norm.quantize)
    layer_norm = staticmethod(norm.layer_norm)
    linear = staticmethod(matmul.linear)
    linear_quantize = staticmethod(matmul.linear_quantize)
    int8_matmul = staticmethod(matmul.int8_matmul)
    norm_linear = staticmethod(narrow.norm_linear)
    mlp = staticmethod(narrow.mlp)
    stem = staticmethod(narrow.stem)
    attention = staticmethod(flash.attention)
    grid_attention = staticmethod(windows.grid_attention)
    window_attention = staticmethod(plain_windows.window_attention)
    tiled_attention = staticmethod(plain_windows.tiled_attention)
    conv_norm = staticmethod(neck.conv_norm)

    encoder_input = staticmethod(resize.encoder_input)
    stretch = staticmethod(resize.stretch)
    resize = staticmethod(resize.resize)

    embed = staticmethod(tokens.embed)
    project = staticmethod(tokens.project)
    attend_among_tokens = staticmethod(tokens.attend_among_tokens)
    attend_to_image = staticmethod(cross.attend_to_image)
    attend_to_tokens = staticmethod(cross.attend_to_tokens)
    upscale = staticmethod(upscaling.upscale)

    enlarge = staticmethod(masks.enlarge)
    measure = staticmethod(masks.measure)
    edges = staticmethod(masks.edges)
    small_regions = staticmethod(regions.small_regions)

    rotary_linear = staticmethod(rotary.rotary_linear)
    memory_attention = staticmethod(memory_attention)
    mask_stem = staticmethod(encoder.mask_stem)
    depthwise = staticmethod(encoder.depthwise)

    @staticmethod
    def group_for(n: int) -> int:
        """How many of the n channels from `linear_quantize` share a scale."""
        return matmul.GROUP

    def explain(self, kernel: str, shape: Shape | None = None) -> str:
        if kernel in self.failures:
            return f"a slower fallback: {self.failures[kernel]}"
        if shape is not None and shape.head not in (0, query_key.HEAD):
            needs = f"a head size of {query_key.HEAD}, not {shape.head}"
            return f"{Portable.name}, then torch: fused rotary positions and q/k norms need {needs}"
        return Portable.name

    def describe(self, device: torch.device) -> list[tuple[str, str]]:
        return [
            ("attention", "Triton flash attention, with windows and position terms inside the kernel"),
            ("matmuls", "Triton, on the tensor cores, with dequantization, GELU and the residual fused"),
            ("tiles", f"those tuned for {launch.family_of(device)}"),
            ("encoder", "one CUDA graph, captured at the first call"),
        ]
