"""What a warp group does with a finished tile of the product."""

import struct

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from freesam.kernels.cuda.hopper.common import columns_of, halves, rows_of, sums
from freesam.kernels.cuda.hopper.rotation import magnitudes, rotate, steps_per_unit, stored, to_stored
from freesam.kernels.cuda.numerics import GELU_A, GELU_B, GELU_C, GELU_LIMIT


@gluon.jit
def fetch_vector(pointer: gl.tensor, first: gl.tensor, N: gl.constexpr, SIZE: gl.constexpr) -> gl.tensor:
    """A tile's share of a vector over the columns, spread over the threads: it waits out the product in
    two registers."""
    index = first + gl.arange(0, SIZE, gl.BlockedLayout([8 // gl.num_warps()], [32], [gl.num_warps()], [0]))
    return gl.load(pointer + index, index < N, 0.0)


@gluon.jit
def spread(vector: gl.shared_memory_descriptor, START: gl.constexpr, like: gl.tensor) -> gl.tensor:
    return vector.slice(START, like.shape[1]).load(gl.SliceLayout(0, like.type.layout))[None, :]


@gluon.jit
def gelu(x: gl.tensor) -> gl.tensor:
    square = gl.minimum(x * x, GELU_LIMIT)
    inner = x * (GELU_A + square * (GELU_B + square * GELU_C))
    tanh = gl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [inner], gl.float32, True, 1)
    return 0.5 * (x * tanh + x)


def _twice(constant: gl.constexpr) -> str:
    return "0x" + struct.pack(">e", constant.value).hex() * 2


# GELU and the smoothing on pairs of fp16, whose error is lost in the rounding to int8. Written
# out because LLVM pairs the values in another order than the tensor cores do, and shuffles at every step.
_SMOOTHED_GELU = gl.constexpr(f"""{{
    .reg .b32 x, s, t, k;
    cvt.rn.f16x2.f32 x, $2, $1;
    mul.f16x2 s, x, x;
    mov.b32 k, {_twice(GELU_LIMIT)}; min.f16x2 s, s, k;
    mov.b32 t, {_twice(GELU_C)}; mov.b32 k, {_twice(GELU_B)}; fma.rn.f16x2 t, s, t, k;
    mov.b32 k, {_twice(GELU_A)}; fma.rn.f16x2 t, s, t, k;
    mul.f16x2 t, t, x;
    tanh.approx.f16x2 t, t;
    fma.rn.f16x2 t, x, t, x;
    fma.rn.f16x2 $0, t, $3, $4;
}}""")


@gluon.jit
def dequantized(total: gl.tensor, row_scale: gl.tensor, vectors: gl.tuple, START: gl.constexpr) -> gl.tensor:
    """Columns from START of the tile, scaled and with their bias. `vectors` begins (bias, scales)."""
    y = gl.convert_layout(total.to(gl.float32), sums(total.shape[1], 16, gl.num_warps()), True)
    if row_scale is not None:
        y *= gl.convert_layout(row_scale, gl.SliceLayout(1, y.type.layout), True)[:, None]
    if len(vectors) > 1:
        y *= spread(vectors[1], START, y)
    return y + spread(vectors[0], START, y)


@gluon.jit
def requantize(
    totals: gl.tuple,
    row_scale: gl.tensor,
    vectors: gl.tuple,
    matrix: gl.shared_memory_descriptor,
    out: gl.tensor,
    out_scales: gl.tensor,
    rows: gl.tensor,
    N: gl.constexpr,
) -> None:
    """GELU, smooth, rotate and round 256 columns of sums, and store the first `rows` rows as one group.

    `vectors` is (bias, scales, half the gain, offset).
    """
    quarters = halves(totals[0]) + halves(totals[1])
    rotated = ()
    for i in gl.static_range(4):
        y = dequantized(quarters[i], row_scale, vectors, 64 * i)
        operands = [y, spread(vectors[2], 64 * i, y), spread(vectors[3], 64 * i, y)]
        y = gl.inline_asm_elementwise(_SMOOTHED_GELU, "=r,f,f,r,r", operands, gl.float16, True, 2)
        rotated += (rotate(y, matrix),)
    factor = steps_per_unit(gl.max(magnitudes(rotated), 1))
    ROWS: gl.constexpr = factor.shape[0]
    index = gl.arange(0, ROWS, factor.type.layout)
    gl.store(out_scales + index, 1 / factor.to(gl.float32), index < rows)
    factor = gl.convert_layout(factor, gl.SliceLayout(1, rotated[0].type.layout), True)[:, None]
    row = rows_of(ROWS, stored(gl.num_warps()))
    out += row * N + columns_of(64, stored(gl.num_warps()))
    for i in gl.static_range(4):
        gl.store(out + 64 * i, to_stored(rotated[i], factor), row < rows)
