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

# GELU's relatives have the same form, x / 2 * (1 + tanh(x * (A + B x^2))), by definition.
TANH_GELU_A = tl.constexpr(0.7978845608)
TANH_GELU_B = tl.constexpr(0.7978845608 * 0.044715)
QUICK_GELU_A = tl.constexpr(0.851)
SILU_A = tl.constexpr(0.5)

# Adding 1.5 * 2^23 leaves the nearest integer, ties to even, in the low bits: a float-to-int conversion
# runs at an eighth of an addition's rate.
ROUNDER = tl.constexpr(12582912.0)

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """In one instruction, to 11 bits. Triton's interpreter runs no assembly."""
    if _INTERPRETED:
        y = 1 - 2 / (1 + tl.exp(tl.minimum(2 * x, 64.0)))
    else:
        y = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    return y


@triton.jit
def exact_gelu(x: tl.tensor) -> tl.tensor:
    """To fp32's rounding, in half the instructions that erf takes. The polynomial is a minimax fit of the
    logarithm of the normal distribution's tail, and keeps falling for any larger magnitude."""
    a = tl.abs(x)
    higher = 0.00712685192 + a * (
        -0.000191691785 + a * (-0.00016129936 + a * (3.37391158e-5 + a * -2.335069e-6))
    )
    tail = tl.exp2(-1 + a * (-1.15110604 + a * (-0.459198284 + a * (-0.0525336055 + a * higher))))
    return (x + a) * 0.5 - a * tail


@triton.jit
def gelu(x: tl.tensor, EXACT: tl.constexpr) -> tl.tensor:
    if EXACT:
        y = exact_gelu(x)
    else:
        half, square = 0.5 * x, tl.minimum(x * x, GELU_LIMIT)
        y = half * _tanh(x * (GELU_A + square * (GELU_B + square * GELU_C))) + half
    return y


@triton.jit
def activate(x: tl.tensor, NAME: tl.constexpr, EXACT: tl.constexpr) -> tl.tensor:
    """NAME: an `Activation`'s."""
    if NAME == "gelu":
        y = gelu(x, EXACT)
    else:
        if NAME == "tanh_gelu":
            inner = x * (TANH_GELU_A + x * x * TANH_GELU_B)
        else:
            inner = x * (QUICK_GELU_A if NAME == "quick_gelu" else SILU_A)
        y = x / (1 + tl.exp(tl.minimum(-2 * inner, 80.0))) if EXACT else 0.5 * x * _tanh(inner) + 0.5 * x
    return y


@triton.jit
def cos_and_sin(x: tl.tensor, EXACT: tl.constexpr) -> tl.tuple:
    """Unless EXACT, in one instruction each, which loses accuracy as x grows: within 1e-4 up to 100."""
    if EXACT or _INTERPRETED:
        cos, sin = tl.cos(x), tl.sin(x)
    else:
        cos = tl.inline_asm_elementwise("cos.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
        sin = tl.inline_asm_elementwise("sin.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    return cos, sin


@triton.jit
def narrowed(x: tl.tensor) -> tl.tensor:
    """fp32 to fp16, on the way into a matmul. Triton would move a plain cast, and the arithmetic before it,
    past the change of layout, and send each fp32 input of that through shared memory."""
    if _INTERPRETED:
        y = x.to(tl.float16)
    else:
        y = tl.inline_asm_elementwise("cvt.rn.f16x2.f32 $0, $2, $1;", "=r,f,f", [x], tl.float16, False, 2)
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
