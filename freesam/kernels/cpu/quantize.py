"""From floating-point activations to int8, a slice of rows at a time."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from freesam.kernels.cpu.floats import matmul
from freesam.kernels.cpu.native import int8 as native
from freesam.kernels.cpu.native import library
from freesam.kernels.operands import ROTATION, Norm, Quantized, Smoothing, padded_width
from freesam.kernels.reference import layer_norm
from freesam.kernels.reference.quantize import hadamard

ROWS_AT_ONCE = 512
"""Keeps a slice's fp32 temporaries in the cache, and below the size at which malloc maps fresh pages. It
divides an image's 4096 tokens, so an image is computed in the same way wherever it is in a batch."""


def row_slices(rows: int) -> list[slice]:
    return [slice(start, start + ROWS_AT_ONCE) for start in range(0, rows, ROWS_AT_ONCE)]


def quantize_slices(source: Callable[[slice], Tensor], rows: int, smoothing: Smoothing) -> Quantized:
    """Smooth, rotate and round the fp32 rows that `source` gives for each slice."""
    channels = len(smoothing.gain)
    width = padded_width(channels)
    values = smoothing.gain.new_empty(rows, width, dtype=torch.int8)
    scales = smoothing.gain.new_empty(1, rows)
    for part in row_slices(rows):
        x = torch.addcmul(smoothing.offset, source(part), smoothing.gain)
        if width != channels:
            x = F.pad(x, (0, width - channels))
        x = matmul(x.reshape(-1, ROTATION), hadamard(x.device)).view(-1, width)
        peaks = torch.maximum(x.amax(1), -x.amin(1))
        values[part] = x.mul_(127 / peaks.clamp_min(1e-30)[:, None]).round_()
        scales[0, part] = peaks / 127
    return Quantized(values, scales, width)


@torch.no_grad()
def quantize(x: Tensor, smoothing: Smoothing, norm: Norm | None = None) -> Quantized:
    """Quantize x [M, K], after `norm` if given, with one scale per row."""
    if x.numel() and (built := library.current()):
        return native.quantize(built, x, smoothing, norm)

    def source(part: slice) -> Tensor:
        return x[part].float() if norm is None else layer_norm(x[part].float(), norm)

    return quantize_slices(source, len(x), smoothing)
