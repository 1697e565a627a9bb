"""What a warp group does with a finished tile of the product."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from freesam.kernels.cuda.hopper.common import columns_of, halves, rows_of, sums
from freesam.kernels.cuda.hopper.rotation import STORED, rotate, to_stored
from freesam.kernels.cuda.numerics import GELU_A, GELU_B, GELU_C, GELU_LIMIT

PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def fetch_vector(pointer: gl.tensor, first: gl.tensor, N: gl.constexpr, SIZE: gl.constexpr) -> gl.tensor:
    """A tile's share of a vector over the columns, spread over the threads: it waits out the product in
    two registers."""
    index = first + gl.arange(0, SIZE, gl.BlockedLayout([2], [32], [4], [0]))
    return gl.load(pointer + index, index < N, 0.0)


@gluon.jit
def spread(vector: gl.shared_memory_descriptor, START: gl.constexpr, like: gl.tensor) -> gl.tensor:
    return vector.slice(START, like.shape[1]).load(gl.SliceLayout(0, like.type.layout))[None, :]


@gluon.jit
def twice_gelu(x: gl.tensor) -> gl.tensor:
    square = gl.minimum(x * x, GELU_LIMIT)
    inner = x * (GELU_A + square * (GELU_B + square * GELU_C))
    tanh = gl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [inner], gl.float32, True, 1)
    return x * tanh + x


@gluon.jit
def dequantized(total: gl.tensor, row_scale: gl.tensor, vectors: gl.tuple, START: gl.constexpr) -> gl.tensor:
    """Columns from START of the tile, scaled and with their bias. `vectors` begins (bias, scales)."""
    y = gl.convert_layout(total.to(gl.float32), sums(total.shape[1]), True)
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
    """GELU, smooth, rotate and round 64 x 256 sums, and store the first `rows` rows as one group.

    `vectors` is (bias, scales, half the gain, offset).
    """
    quarters = halves(totals[0]) + halves(totals[1])
    rotated = ()
    for i in gl.static_range(4):
        y = twice_gelu(dequantized(quarters[i], row_scale, vectors, 64 * i)).to(gl.float16)
        rotated += (rotate(y * spread(vectors[2], 64 * i, y) + spread(vectors[3], 64 * i, y), matrix),)
    peak = gl.max(gl.abs(rotated[0]), 1)
    for i in gl.static_range(1, 4):
        peak = gl.maximum(peak, gl.max(gl.abs(rotated[i]), 1))
    index = gl.arange(0, 64, peak.type.layout)
    gl.store(out_scales + index, peak * (1 / 127), index < rows)
    inverse = (127.0 / gl.maximum(peak, 1e-30))[:, None]
    out += rows_of(64, STORED) * N + columns_of(64, STORED)
    for i in gl.static_range(4):
        gl.store(out + 64 * i, to_stored(rotated[i], inverse), rows_of(64, STORED) < rows)
