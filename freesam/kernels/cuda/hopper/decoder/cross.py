"""The image tokens' attention to a short prompt. A block takes a contiguous share of the runs, so it seldom
has to fetch another prompt."""

from functools import partial

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from freesam.kernels.cuda.decoder import cross as portable
from freesam.kernels.cuda.hopper.common import (
    acc_layout,
    finished,
    follow_previous_kernel,
    halves,
    launch,
    share_of,
    synchronize,
)
from freesam.kernels.cuda.hopper.decoder import operands
from freesam.kernels.cuda.hopper.decoder.operands import RUN, WARPS, C, blocks_for, load, suits
from freesam.kernels.decoder_operands import Image
from freesam.kernels.operands import Norm

_PROBES = gl.constexpr(64)
_TOKENS = gl.constexpr(8)  # of a prompt that has that many probes
_BY_PROBE = gl.constexpr(gl.SliceLayout(0, acc_layout(64, 16, 8)))


@gluon.jit
def _softmax_by_head(scores: gl.tensor) -> gl.tensor:
    by_head = gl.reshape(scores, (RUN, _PROBES // _TOKENS, _TOKENS))
    powers = gl.exp2(by_head - gl.max(by_head, 2)[:, :, None])
    return gl.reshape(powers * (1 / gl.sum(powers, 2))[:, :, None], scores.shape)


@gluon.jit
def _store_normalized(out: gl.tensor, chunks: gl.tuple, bias: gl.tensor, norm: gl.tuple) -> None:
    mean, squares, biased, centred = 0.0, 0.0, (), ()
    for i in gl.static_range(C // 64):
        biased += (chunks[i] + load(bias + 64 * i, 64),)
        mean += gl.sum(biased[i], 1)[:, None] * (1 / C)
    for i in gl.static_range(C // 64):
        centred += (biased[i] - mean,)
        squares += gl.sum(centred[i] * centred[i], 1)
    inverse = gl.rsqrt(squares * (1 / C) + norm[2])[:, None]
    for i in gl.static_range(C // 64):
        y = centred[i] * inverse * load(norm[0] + 64 * i, 64) + load(norm[1] + 64 * i, 64)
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
    kept_probes, kept_values = operands.allocate(_PROBES, C), operands.allocate(_PROBES, C)
    start, end = share_of(batch * RUNS)
    follow_previous_kernel()
    for index in range(start // RUNS, gl.cdiv(end, RUNS)):
        prompt, probe = gl.cast(index, gl.int64), gl.arange(0, _PROBES, _BY_PROBE)
        synchronize()
        operands.fetch(kept_probes, probes + prompt * 2 * _PROBES * C, _PROBES * C, False)
        operands.fetch(kept_values, values + prompt * 2 * _PROBES * C, _PROBES * C, False)
        fence_async_shared()
        synchronize()
        for run in range(gl.maximum(start - index * RUNS, 0), gl.minimum(end - index * RUNS, RUNS)):
            rows, scores, chunks = operands.tokens_of(run) * C, operands.zeros(_PROBES), ()
            for i in gl.static_range(C // 64):
                chunks += (load(image_tokens + prompt * pitch + 64 * i, 64, rows),)
            for i in gl.static_range(C // 64):
                for half in gl.static_range(2):
                    placed = halves(chunks[i])[half] + load(positions + 64 * i + 32 * half, 32, rows)
                    scores = operands.add_product(scores, placed, kept_probes, 64 * i + 32 * half)
            shift = gl.load(shifts + prompt * _PROBES + probe)
            shift += gl.load(prompts + 4 * (prompt * _TOKENS + probe % _TOKENS) + 3)
            weights = operands.as_left(_softmax_by_head(finished((scores,))[0] + shift[None, :]), 64)
            started, mixing = (), operands.parts_of(kept_values)
            for i in gl.static_range(C // 64):
                right = (mixing[0].slice(64 * i, 64, 1), mixing[1].slice(64 * i, 64, 1))
                started += (operands.start_product(weights, right, chunks[i]),)
            _store_normalized(out + (prompt * RUNS + run) * RUN * C, finished(started), bias, norm)


def _update_image(folded: tuple[Tensor, ...], image: Image, bias: Tensor, norm: Norm, out: Tensor) -> None:
    """A longer prompt's probes and values would not fit in shared memory."""
    batch, tokens, width = out.shape
    if not suits(tokens, width) or folded[0].shape[2] != _PROBES.value:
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
