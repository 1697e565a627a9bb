"""Operands and bounds for the CPU's kernels."""

import torch

from freesam.kernels import reference
from freesam.kernels.cpu import Cpu
from freesam.kernels.operands import Norm, Positions, Smoothing, Weight, padded_width

# The largest and the RMS error, relative to the expected result's largest and RMS value.
BOUNDS = {torch.float32: (1e-5, 3e-6), torch.float16: (1e-3, 2e-4), torch.bfloat16: (1e-2, 4e-3)}


def assert_close(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    largest, rms = BOUNDS[expected.dtype]
    difference = actual.double() - expected.double()
    assert difference.abs().max() <= largest * expected.double().abs().max()
    assert difference.norm() <= rms * expected.double().norm()


def assert_same_rounding(actual, expected):
    """Sums in another order may tip a value that lies halfway between two integers."""
    assert (actual.group, actual.values.dtype) == (expected.group, torch.int8)
    assert_close(actual.scales, expected.scales)
    steps = (actual.values.int() - expected.values.int()).abs()
    assert steps.max() <= 1
    assert steps.sum() <= 1 + 1e-3 * steps.numel()


def smoothing(channels):
    return Smoothing(torch.rand(channels) + 0.5, torch.randn(channels))


def norm(channels):
    return Norm(torch.rand(channels) + 0.5, torch.randn(channels), 1e-6)


def int8_operands(rows, channels, outputs, group=None):
    x = reference.quantize(torch.randn(rows, channels), smoothing(channels), group=group)
    values = torch.randint(-127, 128, (outputs, padded_width(channels)), dtype=torch.int8)
    return x, Weight(values, (torch.rand(outputs) + 0.5) / 1000)


def grid_operands(batch, grid, window, heads, depth, dtype=torch.float32):
    qkv = torch.randn(batch, *grid, 3, heads, depth).to(dtype)
    positions = Positions(*((0.2 * torch.randn(2 * size - 1, depth)).to(dtype) for size in window))
    return qkv, positions, depth**-0.5, torch.randn(heads * depth)


cpu = Cpu()
