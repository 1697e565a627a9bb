"""What the kernels for narrow rows share. Each of two warp groups keeps 64 normalised rows on the chip, and
a producer warp streams the weights past them.

A row is a tuple of one or two parts, whose widths are powers of two, with zeros after its K channels.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from freesam.kernels.cuda.hopper.common import barriers, buffers, by_rows, columns_of, tma_load

ROWS = gl.constexpr(by_rows(64))
"""One layout for all the parts of a row, so that its statistics need no conversion."""


@gluon.jit
def load_part(rows: gl.tensor, START: gl.constexpr, WIDTH: gl.constexpr, K: gl.constexpr) -> gl.tensor:
    channel = START + columns_of(WIDTH, ROWS)
    return gl.load(rows + channel) if START + WIDTH <= K else gl.load(rows + channel, channel < K, 0.0)


@gluon.jit
def normalised(rows: gl.tensor, norm: gl.tuple, WIDTHS: gl.tuple, K: gl.constexpr) -> gl.tuple:
    """The LayerNorm of the K channels at each pointer of `rows` [64, 1]."""
    weight, bias, eps = norm
    parts = ()
    for i in gl.static_range(len(WIDTHS)):
        parts += (load_part(rows, i * WIDTHS[0], WIDTHS[i], K),)
    mean = 0.0
    squares = 0.0
    for i in gl.static_range(len(parts)):
        wide = parts[i].to(gl.float32)
        mean += gl.sum(wide, 1)[:, None] * (1 / K)
        squares += gl.sum(wide * wide, 1)[:, None] * (1 / K)
    inverse = gl.rsqrt(gl.maximum(squares - mean * mean, 0.0) + eps)
    result = ()
    for i in gl.static_range(len(parts)):
        y = parts[i].to(gl.float32) * inverse - mean * inverse
        y = y * load_part(weight, i * WIDTHS[0], WIDTHS[i], K) + load_part(bias, i * WIDTHS[0], WIDTHS[i], K)
        result += (y.to(parts[i].dtype),)
    return result


@gluon.jit
def given(head: gl.tensor, tail: gl.tensor) -> gl.tuple:
    present = (head,)
    if tail is not None:
        present += (tail,)
    return present


@gluon.jit
def ring_of(boxes: gl.tuple, STAGES: gl.constexpr) -> gl.tuple:
    """A ring buffer whose stages hold one of each box: its `ready` and `free` barriers, then the memory."""
    ring = (barriers(STAGES, 1), barriers(STAGES, 2))
    for i in gl.static_range(len(boxes)):
        ring += (buffers(boxes[i], STAGES),)
    return ring


@gluon.jit
def fill(ring: gl.tuple, count: gl.tensor, boxes: gl.tuple, corners: gl.tuple, BYTES: gl.constexpr) -> None:
    """Start to load the ring's `count`-th contents."""
    stage = count % ring[0].shape[0]
    mbarrier.wait(ring[1].index(stage), count // ring[0].shape[0] & 1 ^ 1)
    mbarrier.expect(ring[0].index(stage), BYTES)
    for i in gl.static_range(len(boxes)):
        tma_load(boxes[i], corners[i], ring[0].index(stage), ring[2 + i].index(stage))


@gluon.jit
def take(ring: gl.tuple, count: gl.tensor) -> gl.tuple:
    """Wait for the ring's `count`-th contents. They come transposed, as a matmul's right operand."""
    stage = count % ring[0].shape[0]
    mbarrier.wait(ring[0].index(stage), count // ring[0].shape[0] & 1)
    matrices = ()
    for i in gl.static_range(2, len(ring)):
        matrices += (ring[i].index(stage).permute((1, 0)),)
    return matrices


@gluon.jit
def release(ring: gl.tuple, count: gl.tensor) -> None:
    mbarrier.arrive(ring[1].index(count % ring[0].shape[0]))
