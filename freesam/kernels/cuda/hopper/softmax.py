"""A step of the online softmax for 64 queries.

The exponentials are relative to a row's peak, which need only keep them within fp16's range. So a step tries
the old peak, and looks for the maximum and rescales only if that overflows. With real weights, about one step
in fifty does.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from freesam.kernels.cuda.hopper import heads
from freesam.kernels.cuda.hopper.common import narrowed_now, side_by_side

_ONE_EACH = gl.constexpr(
    gl.DistributedLinearLayout(
        reg_bases=[[8, 0]],
        lane_bases=[[0, 1], [0, 2], [1, 0], [2, 0], [4, 0]],
        warp_bases=[[16, 0], [32, 0]],
        block_bases=[],
        shape=[64, 4],
    )
)


# The carry flag says whether either of a thread's sums is above 2 ** 15, by the floats' bits.
_CARRY_IF_LARGE = gl.constexpr("max.u32 $0, $2, $3; add.cc.u32 $1, $0, 0xB8FFFFFF;")
_ANY_CARRY = gl.constexpr(
    "{ .reg .pred p; addc.u32 $0, 0, 0; setp.ne.u32 p, $0, 0; vote.sync.ballot.b32 $0, p, -1; }"
)


@gluon.jit
def _largest(scores: gl.tuple, factor: gl.tensor, terms: gl.tuple) -> gl.tensor:
    """Each row's largest exponent."""
    largest = -1e30
    for i in gl.static_range(len(scores)):
        largest = gl.maximum(largest, gl.max(scores[i], 1) * factor + terms[i])
    return largest


@gluon.jit
def start(scores: gl.tensor, factor: gl.tensor, term: gl.tensor, D: gl.constexpr) -> gl.tuple:
    """The state before the step that begins with this block: the peaks, the sums and the output.

    Each thread sums its own columns: the threads of a row are reduced once, at the end.
    """
    return _largest((scores,), factor, (term,)), gl.zeros((64, 4), gl.float32, _ONE_EACH), heads.zeros(D)


@gluon.jit
def _powers(
    scores: gl.tuple, factor: gl.tensor, terms: gl.tuple, peak: gl.tensor, dtype: gl.constexpr
) -> gl.tuple:
    """Each block's as `dtype`, and each thread's sums of them."""
    narrow, sums = (), ()
    for i in gl.static_range(len(scores)):
        powers = gl.exp2(scores[i] * factor + (terms[i] - peak)[:, None])
        own = gl.convert_layout(gl.sum(gl.sum(gl.reshape(powers, (64, 8, 4, 2)), 3), 1), _ONE_EACH, True)
        sums += (own,)
        narrow += (narrowed_now(powers, dtype),)
    return narrow, sums[0] if len(scores) == 1 else sums[0] + sums[1]


@gluon.jit
def _overflows(sums: gl.tensor) -> gl.tensor:
    """Whether one in this warp may. Gluon has no scalar for each warp, and a reduction over all four would
    take two barriers. So the answer passes from the tensor's assembly to the scalar's in the carry flag."""
    gl.inline_asm_elementwise(
        _CARRY_IF_LARGE, "=r,=r,r,r", [sums.to(gl.int32, bitcast=True)], gl.int32, False, 2
    )
    return gl.inline_asm_elementwise(_ANY_CARRY, "=r", [], gl.int32, False, 1) != 0


@gluon.jit
def _faded(parts: gl.tuple, fade: gl.tensor) -> gl.tuple:
    faded = ()
    for i in gl.static_range(len(parts)):
        faded += ((parts[i] * heads.per_row(fade, parts[i])).to(parts[i].dtype),)
    return faded


@gluon.jit
def weigh(
    state: gl.tuple,
    scores: gl.tuple,
    factor: gl.tensor,
    terms: gl.tuple,
    dtype: gl.constexpr,
    TOGETHER: gl.constexpr,
) -> gl.tuple:
    """The state that the values are to be added to, and their weights.

    scores: one or two blocks of 64 keys. A block's exponents of two are `block * factor + term`, where its
        term has a number for each row, or one for all.
    TOGETHER: how many blocks share a test. Two are faster, and need more registers.
    """
    peak, total, mixed = state
    weights = ()
    for i in gl.static_range(0, len(scores), TOGETHER):
        blocks, added = scores[i : i + TOGETHER], terms[i : i + TOGETHER]
        powers, sums = _powers(blocks, factor, added, peak, dtype)
        if _overflows(sums):  # warps may differ here, so nothing inside may synchronize them
            higher = gl.maximum(peak, _largest(blocks, factor, added))
            fade = gl.exp2(peak - higher)
            total, mixed, weights = (
                total * heads.per_row(fade, total),
                _faded(mixed, fade),
                _faded(weights, fade),
            )
            peak = higher
            powers, sums = _powers(blocks, factor, added, peak, dtype)
        total += sums
        weights += powers
    return (peak, total, mixed), weights[0] if len(scores) == 1 else side_by_side(weights[0], weights[1])
