"""The matmul's epilogue: what a warp group does with a finished tile."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from freesam.kernels.cuda.hopper.common import acc_layout, columns_of, halves, rows_of
from freesam.kernels.cuda.hopper.rotation import magnitudes, rotate, steps_per_unit, stored, to_stored
from freesam.kernels.cuda.numerics import (
    GELU_A,
    GELU_B,
    GELU_C,
    QUICK_GELU_A,
    SILU_A,
    TANH_GELU_A,
    TANH_GELU_B,
)


@gluon.jit
def fetch_vector(
    pointer: gl.tensor, first: gl.tensor, N: gl.constexpr, SIZE: gl.constexpr, GATED: gl.constexpr
) -> gl.tensor:
    """A tile's slice of a per-column vector, spread over the threads: two registers during the matmul.

    If GATED, the vector has 2 N values, and the slice has SIZE / 2 from each half.
    """
    index = gl.arange(0, SIZE, gl.BlockedLayout([8 // gl.num_warps()], [32], [gl.num_warps()], [0]))
    if GATED:
        pointer += index // (SIZE // 2) * N
        index %= SIZE // 2
    index = first + index
    return gl.load(pointer + index, index < N, 0.0)


@gluon.jit
def spread(vector: gl.shared_memory_descriptor, START: gl.constexpr, like: gl.tensor) -> gl.tensor:
    return vector.slice(START, like.shape[1]).load(gl.SliceLayout(0, like.type.layout))[None, :]


@gluon.jit
def activated_six_times(x: gl.tensor, NAME: gl.constexpr) -> gl.tensor:
    """f(6 x) / 3, where f is the `Activation` of this name. In these units the limit of GELU's fit is 1, to
    which a multiplication can saturate for free.

    tanh must be fp32: most inputs lie where it is nearly -1, and fp16's errs to one side there.
    """
    square = gl.inline_asm_elementwise("mul.sat.f32 $0, $1, $1;", "=f,f", [x], gl.float32, True, 1)
    if NAME == "gelu":
        inner = x * (6 * GELU_A + square * (6**3 * GELU_B + square * (6**5 * GELU_C)))
    elif NAME == "tanh_gelu":
        inner = x * (6 * TANH_GELU_A + square * (6**3 * TANH_GELU_B))
    else:
        inner = x * (6 * (QUICK_GELU_A if NAME == "quick_gelu" else SILU_A))
    tanh = gl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [inner], gl.float32, True, 1)
    return x * tanh + x


# Written out because LLVM pairs fp16 values in another order than the tensor cores do, and then shuffles.
_NARROW_AND_SMOOTH = gl.constexpr("{ .reg .b32 x; cvt.rn.f16x2.f32 x, $2, $1; fma.rn.f16x2 $0, x, $3, $4; }")


@gluon.jit
def dequantized(total: gl.tensor, row_scale: gl.tensor, vectors: gl.tuple, START: gl.constexpr) -> gl.tensor:
    """Columns from START of the tile, scaled and with their bias. `vectors` begins (bias, scales)."""
    y = gl.convert_layout(total.to(gl.float32), acc_layout(total.shape[1], 16, gl.num_warps()), True)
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
    column: gl.tensor,
    plan: gl.tuple,
) -> None:
    """Activate, smooth, rotate and round the tile at `column`, and store its first `rows` rows as one group.

    `vectors` is (bias / 6, scales / 6, 3 * gain, offset), or with 18 * gain if gated.
    """
    blocks = halves(totals[0]) + (halves(totals[1]) if totals[1].shape[1] == 128 else totals[1:])
    rotated = ()
    for i in gl.static_range(plan.width // 64):
        y = activated_six_times(dequantized(blocks[i], row_scale, vectors, 64 * i), plan.activation)
        if plan.gated:
            y *= dequantized(blocks[i + 2], row_scale, vectors, 64 * i + plan.head)
        operands = [y, spread(vectors[2], 64 * i, y), spread(vectors[3], 64 * i, y)]
        y = gl.inline_asm_elementwise(_NARROW_AND_SMOOTH, "=r,f,f,r,r", operands, gl.float16, True, 2)
        rotated += (rotate(y, matrix),)
    factor = steps_per_unit(gl.max(magnitudes(rotated), 1))
    ROWS: gl.constexpr = factor.shape[0]
    index = gl.arange(0, ROWS, factor.type.layout)
    gl.store(out_scales + index, 1 / factor.to(gl.float32), index < rows)
    factor = gl.convert_layout(factor, gl.SliceLayout(1, rotated[0].type.layout), True)[:, None]
    row = rows_of(ROWS, stored(gl.num_warps()))
    out += row * plan.pitch + columns_of(64, stored(gl.num_warps()))
    for i in gl.static_range(len(rotated)):
        place, values, inside = out + 64 * i, to_stored(rotated[i], factor), row < rows
        if plan.pitch % plan.width != 0:
            inside &= column + 64 * i < plan.pitch
        gl.store(place, values, inside)
