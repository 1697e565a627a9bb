"""Floating-point matmuls, on the fastest library for this CPU."""

import functools
import platform

import torch
import torch.nn.functional as F
from torch import Tensor


@functools.cache
def onednn_missing() -> str | None:
    """Why oneDNN's x86 kernels cannot be used, or None when they can."""
    if platform.machine().lower() not in ("x86_64", "amd64"):
        return f"oneDNN's kernels are used only on x86-64, and this is {platform.machine()}"
    if not torch.backends.mkldnn.is_available():
        return "this torch was built without oneDNN"
    return None


@functools.cache
def has_bf16() -> bool:
    """Whether bf16 matmuls run on bf16 instructions. Emulated, they are slower than fp32."""
    return (
        onednn_missing() is None
        and torch.cpu._is_avx512_bf16_supported()
        and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )


def matmul_dtype(x: Tensor, weight: Tensor) -> torch.dtype:
    """The dtype to multiply in. fp16 is always widened: few CPUs have it, and torch is slow without."""
    return torch.bfloat16 if x.dtype == weight.dtype == torch.bfloat16 and has_bf16() else torch.float32


def matmul(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T`. torch would send fp32 to MKL, which runs at half of oneDNN's speed on AMD's AVX-512."""
    if onednn_missing() or not x.numel():
        return F.linear(x, weight)
    return torch.ops.mkldnn._linear_pointwise(x, weight.contiguous(), None, "none", [], "")
