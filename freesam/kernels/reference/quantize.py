"""From floating-point activations to int8: normalise, smooth, rotate, round."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from freesam.kernels.operands import ROTATION, Norm, Quantized, Smoothing, padded_width
from freesam.kernels.reference.norm import layer_norm


@functools.cache
def hadamard(device: torch.device, dtype: torch.dtype = torch.float32) -> Tensor:
    """The orthogonal, symmetric 64 x 64 rotation.

    It is the regular Hadamard matrix: all rows have one sum, so a token's mean is not gathered into a
    single channel as Sylvester's matrix would gather it.
    """
    with torch.inference_mode(False):
        base = (1 - 2 * torch.eye(4, dtype=torch.float32, device="cpu").flip(0)) / 2
        return torch.kron(torch.kron(base, base), base).to(device, dtype)


def rotate(x: Tensor) -> Tensor:
    """Mix each run of 64 channels of fp32 x [M, K]; returns [M, padded K]."""
    width = padded_width(x.shape[1])
    if width != x.shape[1]:
        x = F.pad(x, (0, width - x.shape[1]))
    return (x.reshape(-1, ROTATION) @ hadamard(x.device)).view(len(x), width)


def round_rows(x: Tensor, group: int | None = None) -> Quantized:
    """Round fp32 x [M, K] to int8 so that each group's largest magnitude becomes 127: nothing is clipped."""
    group = group or x.shape[1]
    parts = x.split(group, dim=1)
    peaks = torch.stack([part.abs().amax(1) for part in parts])
    inverse = 127 / peaks.clamp_min(1e-30)
    values = [(part * by[:, None]).round().to(torch.int8) for part, by in zip(parts, inverse, strict=True)]
    return Quantized(torch.cat(values, 1), peaks / 127, group)


def quantize(
    x: Tensor, smoothing: Smoothing, norm: Norm | None = None, group: int | None = None
) -> Quantized:
    """Quantize x [M, K], after `norm` if given, with one scale per row (or per group: reference only)."""
    x = x.float() if norm is None else layer_norm(x.float(), norm)
    return round_rows(rotate(torch.addcmul(smoothing.offset, x, smoothing.gain)), group)
