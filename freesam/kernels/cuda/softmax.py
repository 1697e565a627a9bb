"""The step that all these flash attention kernels repeat: add one tile of keys to the online softmax.

A head is held as two powers of two, `head` and `tail`, since 80 is 64 + 16 and not 128. With TAIL = 0 the
tail is never touched and the compiler drops it.
"""

import triton
import triton.language as tl

from freesam.kernels.cuda.numerics import LOG2E


def split_head(size: int) -> tuple[int, int]:
    """The two powers of two, each 16 or more, that cover `size` with least waste; the second may be 0."""
    whole = max(16, triton.next_power_of_2(size))
    tail = max(16, triton.next_power_of_2(max(1, size - whole // 2)))
    return (whole, 0) if tail >= whole // 2 else (whole // 2, tail)


@triton.jit
def _load_part(
    rows: tl.tensor, inside: tl.tensor, START: tl.constexpr, SIZE: tl.constexpr, D: tl.constexpr
) -> tl.tensor:
    channel = START + tl.arange(0, SIZE)[None, :]
    if inside is None and START + SIZE <= D:
        part = tl.load(rows[:, None] + channel)
    elif inside is None:
        part = tl.load(rows[:, None] + channel, channel < D, 0.0)
    else:
        part = tl.load(rows[:, None] + channel, inside[:, None] & (channel < D), 0.0)
    return part


@triton.jit
def load_heads(
    rows: tl.tensor, inside: tl.tensor, D: tl.constexpr, HEAD: tl.constexpr, TAIL: tl.constexpr
) -> tl.tuple:
    """The D channels at each pointer of `rows`, or zeros where `inside`, which may be None, is false."""
    head = _load_part(rows, inside, 0, HEAD, D)
    tail = head
    if TAIL > 0:
        tail = _load_part(rows, inside, HEAD, TAIL, D)
    return head, tail


@triton.jit
def dot_scores(q: tl.tuple, k: tl.tuple, TAIL: tl.constexpr, added: tl.tensor = None) -> tl.tensor:
    """q @ k.T + added. For fp32, three TF32 matmuls on the tensor cores keep about 21 bits."""
    total = tl.dot(q[0], tl.trans(k[0]), added, input_precision="tf32x3")
    if TAIL > 0:
        total = tl.dot(q[1], tl.trans(k[1]), total, input_precision="tf32x3")
    return total


@triton.jit
def start(BM: tl.constexpr, HEAD: tl.constexpr, TAIL: tl.constexpr) -> tl.tuple:
    """Running maximum, running sum and the two parts of the output. The maximum is finite, so that a
    first tile whose keys are all masked does not give inf - inf."""
    return (
        tl.full((BM,), -1e30, tl.float32),
        tl.zeros((BM,), tl.float32),
        tl.zeros((BM, HEAD), tl.float32),
        tl.zeros((BM, TAIL if TAIL > 0 else 16), tl.float32),
    )


@triton.jit
def absorb(state: tl.tuple, tiles: tl.tuple, scale: float, TAIL: tl.constexpr) -> tl.tuple:
    """Add tiles of (scores, by_query, values), with one rescaling of the output for them all.

    The logits are `scores * scale + by_query`, in natural units. The scale must be positive.
    """
    peak, total, head, tail = state
    new_peak = peak
    for i in tl.static_range(len(tiles)):
        new_peak = tl.maximum(new_peak, tl.max(tiles[i][0], 1) * scale + tiles[i][1])
    fade = tl.exp2((peak - new_peak) * LOG2E)
    head *= fade[:, None]
    if TAIL > 0:
        tail *= fade[:, None]
    for i in tl.static_range(len(tiles)):
        scores, by_query, v = tiles[i]
        if v[0].dtype == tl.float32:
            # Subtracting first keeps the low bits of logits in the hundreds.
            weights = tl.exp2((scores * scale + (by_query - new_peak)[:, None]) * LOG2E)
        else:
            weights = tl.exp2(scores * (scale * LOG2E) + ((by_query - new_peak) * LOG2E)[:, None])
        if i == 0:
            added = weights
        else:
            added += weights
        weights = weights.to(v[0].dtype)
        head = tl.dot(weights, v[0], head, input_precision="ieee")
        if TAIL > 0:
            tail = tl.dot(weights, v[1], tail, input_precision="ieee")
    return new_peak, total * fade + tl.sum(added, 1), head, tail


@triton.jit
def _store_part(
    part: tl.tensor, rows: tl.tensor, inside: tl.tensor, bias: tl.tensor, START: tl.constexpr, D: tl.constexpr
) -> None:
    channel = START + tl.arange(0, part.shape[1])[None, :]
    if bias is not None:
        part += tl.load(bias + channel, channel < D, 0.0)
    tl.store(rows[:, None] + channel, part, inside[:, None] & (channel < D))


@triton.jit
def finish(
    state: tl.tuple, rows: tl.tensor, inside: tl.tensor, bias: tl.tensor, D: tl.constexpr, TAIL: tl.constexpr
) -> None:
    """Store the output, plus `bias` [D] unless that is None, at the pointers `rows`."""
    _, total, head, tail = state
    inverse = (1.0 / total)[:, None]
    _store_part(head * inverse, rows, inside, bias, 0, D)
    if TAIL > 0:
        _store_part(tail * inverse, rows, inside, bias, head.shape[1], D)
