"""The matmul's epilogue: what a warp group does with a finished tile."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from freesam.kernels.cuda.hopper.common import acc_layout, columns_of, halves, rows_of
from freesam.kernels.cuda.hopper.rotation import magnitudes, rotate, steps_per_unit, stored, to_stored
from freesam.kernels.cuda.numerics import GELU_A, GELU_B, GELU_C


@gluon.jit
def fetch_vector(pointer: gl.tensor, first: gl.tensor, N: gl.constexpr, SIZE: gl.constexpr) -> gl.tensor:
    """A tile's slice of a per-column vector, spread over the threads: two registers during the matmul."""
    index = first + gl.arange(0, SIZE, gl.BlockedLayout([8 // gl.num_warps()], [32], [gl.num_warps()], [0]))
    return gl.load(pointer + index, index < N, 0.0)


@gluon.jit
def spread(vector: gl.shared_memory_descriptor, START: gl.constexpr, like: gl.tensor) -> gl.tensor:
    return vector.slice(START, like.shape[1]).load(gl.SliceLayout(0, like.type.layout))[None, :]


@gluon.jit
def gelu_of_six_times(x: gl.tensor) -> gl.tensor:
    """gelu(6 x) / 3. In these units the fit's limit is 1, to which a multiplication can saturate for free.

    tanh must be fp32: most inputs lie where it is nearly -1, and fp16's errs to one side there.
    """
    square = gl.inline_asm_elementwise("mul.sat.f32 $0, $1, $1;", "=f,f", [x], gl.float32, True, 1)
    inner = x * (6 * GELU_A + square * (6**3 * GELU_B + square * (6**5 * GELU_C)))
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
    N: gl.constexpr,
) -> None:
    """GELU, smooth, rotate and round the tile, and store the first `rows` rows as one group.

    `vectors` is (bias / 6, scales / 6, 3 * gain, offset).
    """
    blocks = halves(totals[0]) + (halves(totals[1]) if totals[1].shape[1] == 128 else totals[1:])
    rotated = ()
    for i in gl.static_range(len(blocks)):
        y = gelu_of_six_times(dequantized(blocks[i], row_scale, vectors, 64 * i))
        operands = [y, spread(vectors[2], 64 * i, y), spread(vectors[3], 64 * i, y)]
        y = gl.inline_asm_elementwise(_NARROW_AND_SMOOTH, "=r,f,f,r,r", operands, gl.float16, True, 2)
        rotated += (rotate(y, matrix),)
    factor = steps_per_unit(gl.max(magnitudes(rotated), 1))
    ROWS: gl.constexpr = factor.shape[0]
    index = gl.arange(0, ROWS, factor.type.layout)
    gl.store(out_scales + index, 1 / factor.to(gl.float32), index < rows)
    factor = gl.convert_layout(factor, gl.SliceLayout(1, rotated[0].type.layout), True)[:, None]
    row = rows_of(ROWS, stored(gl.num_warps()))
    out += row * N + columns_of(64, stored(gl.num_warps()))
    for i in gl.static_range(len(blocks)):
        gl.store(out + 64 * i, to_stored(rotated[i], factor), row < rows)
