"""The image tokens' attention to a short prompt. A block takes a contiguous share of the runs, so it seldom
has to fetch another prompt."""

from functools import partial

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from freesam.kernels.cuda.decoder import cross as portable
from freesam.kernels.cuda.hopper.common import (
    PLAIN,
    finished,
    follow_previous_kernel,
    launch,
    share_of,
    side_by_side,
    synchronize,
)
from freesam.kernels.cuda.hopper.decoder import operands
from freesam.kernels.cuda.hopper.decoder.operands import PROBES, RUN, WARPS, C, blocks_for, load, suits
from freesam.kernels.cuda.hopper.epilogue import spread
from freesam.kernels.decoder_operands import Image
from freesam.kernels.operands import Norm

_TOKENS = gl.constexpr(8)  # of a prompt that has 64 probes
_LEAD = gl.constexpr(3)  # how many chunks the loads are ahead of the products
_BY_PROBE = gl.constexpr(gl.BlockedLayout([1], [32], [8], [0]))


@gluon.jit
def _issue_loads() -> None:
    """A barrier within the warp group. ptxas would otherwise delay each load until just before its use."""
    code: gl.constexpr = "mov.u32 $0, %tid.x; shr.u32 $0, $0, 7; add.u32 $0, $0, 1; bar.sync $0, 128;"
    gl.inline_asm_elementwise(code, "=r,~{memory}", [], gl.int32, False, 1)


@gluon.jit
def _softmax_by_head(scores: gl.tensor) -> gl.tensor:
    by_head = gl.reshape(scores, (RUN, PROBES // _TOKENS, _TOKENS))
    powers = gl.exp2(by_head - gl.max(by_head, 2)[:, :, None])
    return gl.reshape(powers * (1 / gl.sum(powers, 2))[:, :, None], scores.shape)


@gluon.jit
def _store_normalized(out: gl.tensor, chunks: gl.tuple, vectors: gl.tuple, eps: float) -> None:
    bias, norm_weight, norm_bias = vectors
    mean, squares, biased, centred = 0.0, 0.0, (), ()
    for i in gl.static_range(C // 64):
        biased += (chunks[i] + spread(bias, 64 * i, chunks[i]),)
        mean += gl.sum(biased[i], 1)[:, None] * (1 / C)
    for i in gl.static_range(C // 64):
        centred += (biased[i] - mean,)
        squares += gl.sum(centred[i] * centred[i], 1)
    inverse = gl.rsqrt(squares * (1 / C) + eps)[:, None]
    for i in gl.static_range(C // 64):
        y = centred[i] * inverse
        y = y * spread(norm_weight, 64 * i, y) + spread(norm_bias, 64 * i, y)
        operands.store(out + 64 * i, y, C)


@gluon.jit(do_not_specialize=["batch"])
def hopper_to_tokens_kernel(
    probes: gl.tensor,
    shifts: gl.tensor,
    values: gl.tensor,
    prompts: gl.tensor,
    image_tokens: gl.tensor,
    positions: gl.tensor,
    bias: gl.tensor,
    norm: gl.tuple,
    out: gl.tensor,
    pitch: int,
    batch: int,
    RUNS: gl.constexpr,
) -> None:
    """The image tokens are also the accumulators, which adds the residual."""
    kept_probes, kept_values = operands.allocate(PROBES, C), operands.allocate(PROBES, C)
    start, end = share_of(batch * RUNS)
    follow_previous_kernel()
    vectors = (operands.keep(bias), operands.keep(norm[0]), operands.keep(norm[1]))
    for index in range(start // RUNS, gl.cdiv(end, RUNS)):
        prompt, probe = gl.cast(index, gl.int64), gl.arange(0, PROBES, _BY_PROBE)
        synchronize()
        operands.fetch(kept_probes, probes + prompt * 2 * PROBES * C, PROBES * C, False)
        operands.fetch(kept_values, values + prompt * 2 * PROBES * C, PROBES * C, False)
        shift = gl.load(shifts + prompt * PROBES + probe)
        shift += gl.load(prompts + 4 * (prompt * _TOKENS + probe % _TOKENS) + 3)
        kept_shift = gl.allocate_shared_memory(gl.float32, [PROBES], PLAIN, shift)
        fence_async_shared()
        synchronize()
        for run in range(gl.maximum(start - index * RUNS, 0), gl.minimum(end - index * RUNS, RUNS)):
            rows, scores = operands.tokens_of(run) * C, operands.zeros(PROBES)
            pairs = ()
            for i in gl.static_range(C // 32 + _LEAD):
                if i >= _LEAD:
                    _issue_loads()
                    x, place = pairs[i - _LEAD]
                    scores = operands.add_product(scores, x + place, kept_probes, 32 * (i - _LEAD))
                if i < C // 32:
                    x = load(image_tokens + prompt * pitch + 32 * i, 32, rows)
                    pairs += ((x, load(positions + 32 * i, 32, rows)),)
            scores = finished((scores,))[0]
            weights = operands.as_left(_softmax_by_head(scores + spread(kept_shift, 0, scores)), 64)
            started, mixing = (), operands.parts_of(kept_values)
            for i in gl.static_range(C // 64):
                right = (mixing[0].slice(64 * i, 64, 1), mixing[1].slice(64 * i, 64, 1))
                x = side_by_side(pairs[2 * i][0], pairs[2 * i + 1][0])
                x = gl.convert_layout(x, scores.type.layout, True)
                started += (operands.start_product(weights, right, x),)
            _store_normalized(out + (prompt * RUNS + run) * RUN * C, finished(started), vectors, norm[2])


def _update_image(folded: portable.Folded, image: Image, bias: Tensor, norm: Norm, out: Tensor) -> None:
    """A longer prompt's probes and values would not fit in shared memory."""
    batch, tokens, width = out.shape
    if not suits(tokens, width) or folded.probes.shape[2] != PROBES.value:
        return portable.update_image(folded, image, bias, norm, out)
    runs = tokens // RUN.value
    launch(
        hopper_to_tokens_kernel,
        (blocks_for(batch * runs, out.device),),
        out.device,
        *(*folded, *image, bias, (*norm,), out, portable.pitch_of(image), batch),
        RUNS=runs,
        num_warps=WARPS.value,
    )


attend_to_tokens = partial(portable.attend_to_tokens, update=_update_image)
