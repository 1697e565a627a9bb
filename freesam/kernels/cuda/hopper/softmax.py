"""A step of the online softmax for 64 queries. Its scores are a tuple of one or two blocks of 64 keys."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from freesam.kernels.cuda.hopper import heads
from freesam.kernels.cuda.hopper.common import acc_layout, narrowed_now, side_by_side
from freesam.kernels.cuda.numerics import LOG2E

_ONE_EACH = gl.constexpr(
    gl.DistributedLinearLayout(
        reg_bases=[[8, 0]],
        lane_bases=[[0, 1], [0, 2], [1, 0], [2, 0], [4, 0]],
        warp_bases=[[16, 0], [32, 0]],
        block_bases=[],
        shape=[64, 4],
    )
)


@gluon.jit
def start(D: gl.constexpr) -> gl.tuple:
    """The running maximum, sums and output. Each thread sums its own columns: the threads of a row are
    reduced once, at the end."""
    peak = gl.full((64,), -1e30, gl.float32, gl.SliceLayout(1, acc_layout(64)))
    return peak, gl.zeros((64, 4), gl.float32, _ONE_EACH), heads.zeros(D)


@gluon.jit
def exponentials(scores: gl.tuple, peak: gl.tensor, scale: gl.tensor) -> gl.tuple:
    """The new maximum, in powers of two, and the blocks' powers below it."""
    largest = scores[0] if len(scores) == 1 else gl.maximum(scores[0], scores[1])
    new_peak = gl.maximum(peak, gl.max(largest, 1) * (scale * LOG2E))
    powers = ()
    for i in gl.static_range(len(scores)):
        powers += (gl.exp2(scores[i] * (scale * LOG2E) - new_peak[:, None]),)
    return new_peak, powers


@gluon.jit
def weigh(
    powers: gl.tuple, drop: gl.tensor, total: gl.tensor, mixed: gl.tuple, dtype: gl.constexpr
) -> gl.tuple:
    """The sums with the powers added, the output rescaled, and the powers as one matrix of `dtype`.

    drop: the old maximum minus the new one.
    """
    fade = gl.exp2(drop)
    added = powers[0] if len(powers) == 1 else powers[0] + powers[1]
    own = gl.sum(gl.sum(gl.reshape(added, (64, 8, 4, 2)), 3), 1)
    total = total * heads.per_row(fade, total) + gl.convert_layout(own, _ONE_EACH, True)
    faded = ()
    for part in gl.static_range(len(mixed)):
        faded += (mixed[part] * heads.per_row(fade, mixed[part]),)
    weights = narrowed_now(powers[0], dtype)
    if len(powers) == 2:
        weights = side_by_side(weights, narrowed_now(powers[1], dtype))
    return total, faded, weights
