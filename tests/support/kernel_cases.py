"""Shared by the kernel tests. Triton runs on the GPU if there is one, and else in its interpreter."""

import pkgutil

import pytest
import torch

from freesam.kernels.backend import REFERENCE
from freesam.kernels.operands import Activation, Angles, Norm, QueryKey, Smoothing, Weight
from freesam.kernels.reference.quantize import rotate, round_rows

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
# The interpreter computes in NumPy, which has no bf16.
DTYPES = [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]
ROUNDING = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}
ACTIVATIONS = [*map(Activation, ("gelu", "tanh_gelu", "quick_gelu", "silu")), Activation("silu", gated=True)]


def on_gpu(*values):
    return pytest.param(*values, marks=pytest.mark.gpu)


def randn(*shape, dtype=torch.float32):
    return torch.randn(*shape, device=DEVICE).to(dtype)


def random_norm(width):
    return Norm(1 + 0.2 * randn(width), 0.2 * randn(width), 1e-6)


def random_smoothing(width):
    return Smoothing((0.3 * randn(width)).exp(), 0.2 * randn(width))


def random_query_key(size, tokens, norm, pairing, device=DEVICE):
    """norm: layer, rms or None. pairing: halves, neighbours or None."""
    weight, bias = 0.2 * torch.randn(2, 2, size, device=device)
    theta, halves = 2 * torch.randn(tokens, size // 2, device=device), pairing == "halves"
    table = torch.stack([theta.cos(), theta.sin()], 1 if halves else 2).flatten(1)
    norm = norm and Norm(1 + weight, bias if norm == "layer" else None, 1e-6)
    return QueryKey(size, norm, pairing and Angles(table, halves))


def int8_weight(outputs, inputs):
    rounded = round_rows(rotate(randn(outputs, inputs) / inputs**0.5))
    return Weight(rounded.values, rounded.scales[0])


def dequantized(x):
    return x.values * x.scales.T.repeat_interleave(x.group, dim=1)[:, : x.values.shape[1]]


def assert_near(got, want, rms, largest=None):
    """Both the RMS error and the largest one, each relative to the same measure of `want`."""
    assert got.shape == want.shape
    got, want = got.double(), want.double()
    assert (got - want).norm() <= rms * want.norm()
    assert (got - want).abs().max() <= (largest or 4 * rms) * want.abs().max()


def backend(name):
    """A new backend, whatever this machine would choose."""
    places = {"aten": "aten:Aten", "cuda": "cuda:Portable", "cuda.hopper": "cuda.hopper:Hopper"}
    if name == "reference":
        return REFERENCE
    if name != "aten":
        pytest.importorskip("triton", "3.6" if name == "cuda.hopper" else None)
    return pkgutil.resolve_name(f"freesam.kernels.{places[name]}")()
