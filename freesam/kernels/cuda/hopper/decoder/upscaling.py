"""From image tokens to logits. Half of the first layer's weights fit in shared memory, so a block makes
either the upper or the lower two rows of each token's 4 x 4 pixels.

Its two warp groups would gain a tenth by taking turns, and would deadlock: Triton 3.9 puts a barrier for the
whole block after each matmul.
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from freesam.kernels.cuda.decoder import upscaling as portable
from freesam.kernels.cuda.hopper.common import (
    finished,
    follow_previous_kernel,
    halves,
    launch,
    synchronize,
)
from freesam.kernels.cuda.hopper.decoder import operands
from freesam.kernels.cuda.hopper.decoder.operands import RUN, WARPS, C, blocks_for, load, suits
from freesam.kernels.cuda.numerics import exact_gelu
from freesam.kernels.decoder_operands import Upscaling

_MIDDLE, _LAST = gl.constexpr(64), gl.constexpr(32)  # channels after each layer


@gluon.jit
def _four_pixels(
    x: gl.tensor,
    y_at: gl.tensor,
    x_at: gl.tensor,
    second: gl.shared_memory_descriptor,
    vectors: gl.tuple,
    skips: gl.tuple,
    W: gl.constexpr,
) -> gl.tuple:
    """The channels of the 2 x 2 pixels that x, the first layer's product at these places, becomes."""
    first_bias, norm_weight, norm_bias, eps, second_bias = vectors
    x += load(first_bias, _MIDDLE)
    if len(skips) > 0:
        x += load(skips[1], _MIDDLE, (y_at * 2 * W + x_at) * _MIDDLE)
    x -= gl.sum(x, 1)[:, None] * (1 / _MIDDLE)
    x *= gl.rsqrt(gl.sum(x * x, 1) * (1 / _MIDDLE) + eps)[:, None]
    x = exact_gelu(x * load(norm_weight, _MIDDLE) + load(norm_bias, _MIDDLE))
    upper, lower = halves(finished((operands.add_product(operands.zeros(4 * _LAST), x, second, 0),))[0])
    products, pixels = halves(upper) + halves(lower), ()
    for i in gl.static_range(4):
        y = products[i] + load(second_bias, _LAST)
        if len(skips) > 0:
            y += load(skips[0], _LAST, ((2 * y_at + i // 2) * 4 * W + 2 * x_at + i % 2) * _LAST)
        pixels += (exact_gelu(y),)
    return pixels


@gluon.jit
def _store_logits(out: gl.tensor, pixels: gl.tuple, weights: gl.tensor, PITCH: gl.constexpr) -> None:
    for i in gl.static_range(4):
        gl.store(out + (i // 2 * PITCH + i % 2), gl.sum(pixels[i] * weights, 1))


@gluon.jit(do_not_specialize=["batch", "M"], do_not_specialize_on_alignment=["scores"])
def hopper_upscale_kernel(
    image_tokens: gl.tensor,
    first: gl.tensor,
    second: gl.tensor,
    vectors: gl.tuple,
    skips: gl.tuple,
    filters: gl.tensor,
    scores: gl.tensor,
    floor: float,
    out: gl.tensor,
    batch: int,
    M: int,
    H: gl.constexpr,
    W: gl.constexpr,
) -> None:
    RUNS: gl.constexpr = H * W // RUN
    down = gl.program_id(0) % 2
    kept_first, kept_second = operands.allocate(2 * _MIDDLE, C), operands.allocate(4 * _LAST, _MIDDLE)
    follow_previous_kernel()
    operands.fetch(kept_first, first + down * 2 * _MIDDLE * C, 4 * _MIDDLE * C, True)
    operands.fetch(kept_second, second, 4 * _LAST * _MIDDLE, True)
    fence_async_shared()
    synchronize()
    for task in range(gl.program_id(0) // 2, batch * RUNS, gl.num_programs(0) // 2):
        prompt, token, failed = (task // RUNS).to(gl.int64), operands.tokens_of(task % RUNS), 0
        for mask in range(M):
            failed += (gl.load(scores + prompt * M + mask) <= floor).to(gl.int32)
        if failed < M:
            chunks, total = (), operands.zeros(2 * _MIDDLE)
            for i in gl.static_range(C // 32):
                chunks += (load(image_tokens + prompt * H * W * C + 32 * i, 32, token * C),)
            for i in gl.static_range(C // 32):
                total = operands.add_product(total, chunks[i], kept_first, 32 * i)
            coming = gl.minimum(task + gl.num_programs(0) // 2, batch * RUNS - 1)
            operands.prefetch(image_tokens + coming.to(gl.int64) * RUN * C, RUN)
            current, following = halves(finished((total,))[0])
            for across in range(2):
                y_at, x_at = token // W * 2 + down, token % W * 2 + across
                pixels = _four_pixels(current, y_at, x_at, kept_second, vectors, skips, W)
                for index in range(prompt * M, (prompt + 1) * M):
                    if not gl.load(scores + index) <= floor:
                        corner = out + (index * 4 * H + 2 * y_at) * 4 * W + 2 * x_at
                        _store_logits(corner, pixels, load(filters + index * _LAST, _LAST), 4 * W)
                current = following


def upscale(
    image_tokens: Tensor,
    grid: tuple[int, int],
    layers: Upscaling,
    filters: Tensor,
    scores: Tensor,
    floor: float,
) -> Tensor:
    (batch, tokens, width), count, gpu = image_tokens.shape, filters.shape[1], image_tokens.device
    if not suits(tokens, width):
        return portable.upscale(image_tokens, grid, layers, filters, scores, floor)
    vectors = layers.first.bias, *layers.norm, layers.second.bias
    out = image_tokens.new_empty((batch, count, 4 * grid[0], 4 * grid[1]))
    launch(
        hopper_upscale_kernel,
        (blocks_for(2 * batch * tokens // RUN.value, gpu) // 2 * 2,),
        gpu,
        *(image_tokens, *portable.matrices_of(layers), vectors, layers.skips),
        *(filters, scores.contiguous(), floor, out, batch, count),
        H=grid[0],
        W=grid[1],
        num_warps=WARPS.value,
    )
    return out
