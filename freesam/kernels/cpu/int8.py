"""Exact int8 matmuls: in the native library if there is one, otherwise by one of three torch methods."""

import functools
import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from freesam.errors import FallbackWarning, first_line
from freesam.kernels import reference
from freesam.kernels.cpu import floats
from freesam.kernels.cpu.native import int8 as native
from freesam.kernels.cpu.native import library
from freesam.kernels.cpu.quantize import ROWS_AT_ONCE
from freesam.kernels.operands import Weight

Matmul = Callable[[Tensor], Tensor]
"""From int8 x [M, K] to a new fp32 `x @ values.T * scales` [M, N], for the weight that it was made from."""

# Without VNNI, each two adjacent u8 * s8 terms are summed in 16 bits with saturation. 255 * 128 still fits.
_PAIR_LIMIT = 128


class DirectMatmul:
    """oneDNN's u8 * s8 matmul on a prepacked weight. Exact where the CPU accumulates in 32 bits."""

    def __init__(self, values: Tensor, scales: Tensor) -> None:
        self.packed = torch.ops.onednn.qlinear_prepack(values.contiguous(), [ROWS_AT_ONCE, values.shape[1]])
        self.scales = scales.contiguous()
        self.zero_points = torch.zeros_like(scales, dtype=torch.int64)

    def __call__(self, x: Tensor) -> Tensor:
        # Flipping the top bit adds 128. Signed input would send oneDNN to its reference loop on some CPUs.
        unsigned = x.contiguous().view(torch.uint8) ^ 128
        operands = unsigned, 1.0, 128, self.packed, self.scales, self.zero_points
        return torch.ops.onednn.qlinear_pointwise(*operands, None, 1.0, 0, torch.float32, "none", [], "")


class SplitMatmul:
    """Splits the weight into a dense part that cannot saturate 16 bits and a sparse remainder.

    Rotated weights are close to Gaussian, so about one value in a hundred has a remainder. The usual fix,
    7-bit operands, would double one side's rounding error.
    """

    def __init__(self, values: Tensor, scales: Tensor) -> None:
        pairs = values[:, 0::2].short() + values[:, 1::2]
        excess = pairs - pairs.clamp(-_PAIR_LIMIT, _PAIR_LIMIT)
        safe = values.clone()
        safe[:, 0::2] -= excess.to(torch.int8)
        self.dense = DirectMatmul(safe, scales)
        rows, columns = excess.nonzero(as_tuple=True)
        self.columns = columns.int()
        self.starts = F.pad(excess.count_nonzero(1).cumsum(0)[:-1], (1, 0)).int()
        self.remainders = excess[rows, columns] * scales[rows]

    def __call__(self, x: Tensor) -> Tensor:
        # A weighted embedding bag is torch's fastest sparse-by-dense matmul.
        channels = x[:, 0::2].float().T.contiguous()
        rest = F.embedding_bag(
            self.columns, channels, self.starts, mode="sum", per_sample_weights=self.remainders
        )
        return self.dense(x).add_(rest.T.contiguous())


class WidenedMatmul:
    """The integers multiplied in fp32, which any CPU can do."""

    def __init__(self, values: Tensor, scales: Tensor) -> None:
        self.values, self.scales = values, scales

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(x.float(), self.values.float()).mul_(self.scales)


class Method(NamedTuple):
    make: Callable[[Tensor, Tensor], Matmul]
    description: str


def _is_exact(make: Callable[[Tensor, Tensor], Matmul]) -> bool:
    """Try a matmul on rows of extreme values, with every pattern of signs in a run of four."""
    bits = torch.arange(64, device="cpu")[:, None] >> torch.arange(128, device="cpu") % 4 & 1
    values = (bits * 254 - 127).to(torch.int8)
    ones = torch.ones(len(values), dtype=torch.float32, device="cpu")
    return torch.equal(make(values, ones)(values), (values.double() @ values.double().T).float())


@functools.cache
def method() -> Method:
    """The fastest exact matmul. Found by testing, not from CPU flags, which oneDNN can be set to ignore."""
    reason = floats.onednn_missing()
    if reason is None:
        try:
            if _is_exact(DirectMatmul):
                return Method(DirectMatmul, "oneDNN int8: this CPU accumulates int8 in 32 bits (VNNI)")
            if _is_exact(SplitMatmul):
                return Method(SplitMatmul, "oneDNN int8, kept exact by a sparse correction: no VNNI here")
            reason = "oneDNN's int8 matmul is not exact on this CPU"
        except (AttributeError, RuntimeError) as error:
            reason = f"oneDNN's int8 matmul failed ({first_line(error)})"
    return Method(WidenedMatmul, f"fp32 in place of int8, which is slower: {reason}")


@functools.cache
def _warn_once(description: str) -> None:
    warnings.warn(f"CPU matmuls run in {description}", FallbackWarning, stacklevel=2)


def matmul_of(weight: Weight) -> Matmul:
    """The matmul for an int8 weight, which is packed at first use."""
    if "cpu" not in weight.packed:
        assert weight.scales is not None
        make, description = method()
        if make is WidenedMatmul:
            _warn_once(description)
        weight.packed["cpu"] = make(weight.values, weight.scales)
    return weight.packed["cpu"]


def native_for(a: Tensor, b: Tensor) -> library.Library | None:
    """The native library to multiply a [M, K] by b [N, K] with, or None to use torch."""
    return library.current() if a.numel() and b.numel() else None


def int8_matmul(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b.T` in int32 for int8 a [M, K] and b [N, K]. Packing b for a single use would not pay."""
    if built := native_for(a, b):
        return native.int8_matmul(built, a, b)
    # torch's integer matmul is oneDNN's with AVX-512 VNNI, and a scalar loop without.
    fast = torch.backends.mkldnn.enabled and torch.cpu._is_vnni_supported() and method().make is DirectMatmul
    if not fast or not a.numel() or not b.numel():
        return reference.int8_matmul(a, b)
    # It reads the leading dimension from the strides, even those of an axis of size 1.
    a, b = (x.contiguous().view(-1).view(x.shape) for x in (a, b))
    return torch._int_mm(a, b.T) if a.shape[1] > 1 else a.int() * b.T
