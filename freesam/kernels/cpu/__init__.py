"""The CPU backend: our C++ library in `native`, with oneDNN through torch for the rest and as a fallback."""

from functools import partial

import torch
from torch import Tensor

from freesam.kernels.backend import Backend, Shape
from freesam.kernels.cpu import attention, floats, int8, linear, masks, narrow, norm, quantize
from freesam.kernels.cpu.native import floats as native_floats
from freesam.kernels.cpu.native import library
from freesam.kernels.cpu.native import narrow as native_narrow
from freesam.kernels.cpu.native.variants import VARIANTS
from freesam.kernels.reference import decoder


def _matmul(a: Tensor, b: Tensor) -> Tensor:
    """The decoder uses our own matmul, so that a job's files do not depend on the number of threads."""
    built = library.current()
    return a @ b if built is None else native_floats.matmul(built, a, b)


def _linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return _matmul(x, weight.T).contiguous() + bias


class Cpu(Backend):
    name = "torch"
    PATCH = native_narrow.PATCH

    quantize = staticmethod(quantize.quantize)
    linear_quantize = staticmethod(linear.linear_quantize)
    linear = staticmethod(linear.linear)
    int8_matmul = staticmethod(int8.int8_matmul)
    norm_linear = staticmethod(narrow.norm_linear)
    mlp = staticmethod(narrow.mlp)
    stem = staticmethod(narrow.stem)
    grid_attention = staticmethod(attention.grid_attention)
    window_attention = staticmethod(attention.window_attention)
    tiled_attention = staticmethod(attention.tiled_attention)
    norm_attention = staticmethod(narrow.norm_attention)
    attention = staticmethod(attention.attention)
    conv_norm = staticmethod(norm.conv_norm)

    project = staticmethod(partial(decoder.project, linear=_linear))
    attend_to_image = staticmethod(partial(decoder.attend_to_image, matmul=_matmul))
    attend_to_tokens = staticmethod(partial(decoder.attend_to_tokens, matmul=_matmul))
    upscale = staticmethod(partial(decoder.upscale, matmul=_matmul))

    enlarge = staticmethod(masks.enlarge)
    measure = staticmethod(masks.measure)
    edges = staticmethod(masks.edges)

    def is_narrow(self, weights: torch.dtype, rows: torch.dtype, channels: int) -> bool:
        return narrow.fits(weights, rows, channels) and library.current() is not None

    def explain(self, kernel: str, shape: Shape | None = None) -> str:
        built, reason = library.choose()
        is_float = kernel == "linear" and shape is not None and shape.dtype != torch.int8
        if shape and is_float and not narrow.fits(shape.dtype, shape.rows or shape.dtype, shape.inputs):
            return self.name
        return f"{self.name}: {reason}" if built is None else f"C++ ({built.name})"

    def describe(self, device: torch.device) -> list[tuple[str, str]]:
        missing, (built, reason) = floats.onednn_missing(), library.choose()
        matmuls = f"torch's own ({missing})" if missing else "oneDNN"
        halves = "fp16 and bf16 are widened to fp32, since this CPU has no instructions for them"
        if floats.has_bf16():
            halves = "bf16 runs on the CPU's bf16 instructions, fp16 is widened to fp32"
        if built is None:
            kernels = f"torch's, which are slower than freesam's own: {reason}"
            integers = int8.method().description
            blocks = "all blocks" if missing else "windows, oneDNN matmuls for global blocks"
            attends = f"fp32, a slice of queries at a time: torch's flash kernel for {blocks}"
        else:
            kernels = f"freesam's own for {built.name} ({reason or 'the best that this CPU runs'})"
            integers = "exact, with quantization, GELU and the residual fused"
            numbers = "8-bit and 16-bit integers" if VARIANTS[built.name].has_vnni else "16-bit integers"
            numbers += " or bf16" if built.name == "amx" else ""
            attends = f"fused flash attention, on {numbers} in an int8 model"
        return [
            ("CPU kernels", kernels),
            ("threads", str(torch.get_num_threads())),
            ("int8 matmuls", integers),
            ("float matmuls", f"{matmuls}; {halves}"),
            ("attention", attends),
        ]
