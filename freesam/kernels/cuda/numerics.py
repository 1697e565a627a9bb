"""Arithmetic that several Triton kernels share."""

import triton
import triton.language as tl

LOG2E = tl.constexpr(1.4426950408889634)

# atanh(erf(x / sqrt 2)) as x * (A + B x^2 + C x^4): a minimax fit that gives GELU within 3e-5, where the
# usual two-term formula is 5e-4 off. Past x^2 = 36 the fit turns down, and tanh is 1 anyway.
GELU_A = tl.constexpr(0.7975079)
GELU_B = tl.constexpr(0.03700565)
GELU_C = tl.constexpr(-0.000351517)
GELU_LIMIT = tl.constexpr(36.0)

# Adding 1.5 * 2^23 leaves the nearest integer, ties to even, in the low bits: a float-to-int conversion
# runs at an eighth of an addition's rate.
ROUNDER = tl.constexpr(12582912.0)


@triton.jit
def gelu(x: tl.tensor, EXACT: tl.constexpr) -> tl.tensor:
    if EXACT:
        y = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    else:
        square = tl.minimum(x * x, GELU_LIMIT)
        slope = -2 * LOG2E * GELU_A + square * (-2 * LOG2E * GELU_B + square * (-2 * LOG2E * GELU_C))
        y = x / (1 + tl.exp2(tl.minimum(x * slope, 64.0)))
    return y


@triton.jit
def to_int8(x: tl.tensor, peak: tl.tensor) -> tl.tensor:
    """Round x so that `peak`, its largest magnitude, becomes 127."""
    shifted = x * (127.0 / tl.maximum(peak, 1e-30)) + ROUNDER
    return shifted.to(tl.int32, bitcast=True).to(tl.int8)


@triton.jit
def load_hadamard(pointer: tl.tensor) -> tl.tensor:
    index = tl.arange(0, 64)
    return tl.load(pointer + index[:, None] * 64 + index[None, :])
