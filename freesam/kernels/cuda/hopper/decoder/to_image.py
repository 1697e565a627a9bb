"""The prompt tokens' attention to the image, as flash attention for 64 probes at a time.

Two warp groups take turns to load a step of image tokens and split it into a stage of shared memory, and a
third multiplies. The loads need L1 for their time in flight, so the block leaves it 60 KiB.
"""

from functools import partial

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from freesam.kernels.cuda.decoder import cross as portable
from freesam.kernels.cuda.decoder.split import split
from freesam.kernels.cuda.hopper.common import (
    acc_layout,
    barriers,
    columns_of,
    finished,
    follow_previous_kernel,
    launch,
    retire,
    rows_of,
    share_of,
    swizzled,
    synchronize,
)
from freesam.kernels.cuda.hopper.decoder import operands
from freesam.kernels.cuda.hopper.decoder.operands import PROBES, C, blocks_for, suits
from freesam.kernels.decoder_operands import Image

_STEP, _RUN = gl.constexpr(32), gl.constexpr(256)  # image tokens
_STEPS = gl.constexpr(_RUN.value // _STEP.value)
_LOADED = gl.constexpr(gl.BlockedLayout([1, 4], [2, 16], [4, 1], [1, 0]))


@gluon.jit
def _places(ROWS: gl.constexpr, COLUMNS: gl.constexpr) -> gl.tensor:
    return rows_of(ROWS, _LOADED) * C + columns_of(COLUMNS, _LOADED)


@gluon.jit
def _feed(
    ring: gl.tuple,
    image: gl.tuple,
    tasks: gl.tensor,
    J: gl.tensor,
    STAGE: gl.constexpr,
    RUNS: gl.constexpr,
) -> None:
    """A stage holds the two parts of the values, and then those of the keys."""
    stages, ready, free = ring
    image_tokens, positions, pitch = image
    start, end = share_of(tasks)
    follow_previous_kernel()
    for step in range(start * _STEPS + STAGE, end * _STEPS, 2):
        prompt, top = step // (RUNS * _STEPS) * PROBES // J, step % (RUNS * _STEPS) * _STEP
        own = image_tokens + prompt.to(gl.int64) * pitch
        chunks = ()
        for i in gl.static_range(C // 64):  # in chunks, or the parts would not fit in registers
            places = top * C + 64 * i + _places(_STEP, 64)
            chunks += (
                gl.load(own + places, cache_modifier=".cg"),
                gl.load(positions + places, cache_modifier=".cg"),
            )
        operands.prefetch(own + gl.minimum(top + 2 * _STEP, RUNS * _RUN - _STEP) * C, _STEP)
        mbarrier.wait(free.index(STAGE), (step - start * _STEPS) // 2 & 1 ^ 1)
        for i in gl.static_range(C // 64):
            parts = split(chunks[2 * i]) + split(chunks[2 * i] + chunks[2 * i + 1])
            for part in gl.static_range(4):
                stages.index(4 * STAGE + part).slice(64 * i, 64, 1).store(parts[part])
        fence_async_shared()
        synchronize()
        mbarrier.arrive(ready.index(STAGE))


@gluon.jit
def _mix_run(ring: gl.tuple, probes: gl.shared_memory_descriptor) -> gl.tuple:
    """One run's part of `Runs`. It uses each stage an even number of times, so the phases start at 0."""
    stages, ready, free = ring
    BY_PROBE: gl.constexpr = gl.SliceLayout(1, acc_layout(_STEP))
    peak, total = gl.full((PROBES,), -1e30, gl.float32, BY_PROBE), gl.zeros((PROBES,), gl.float32, BY_PROBE)
    acc = gl.zeros((PROBES, C), gl.float32, acc_layout(C))
    for step in range(_STEPS):
        stage = step % 2
        mbarrier.wait(ready.index(stage), step // 2 & 1)
        keys = (stages.index(4 * stage + 2).permute((1, 0)), stages.index(4 * stage + 3).permute((1, 0)))
        scores = gl.zeros((PROBES, _STEP), gl.float32, acc_layout(_STEP))
        scores = finished((operands.start_product(operands.parts_of(probes), keys, scores),))[0]
        higher = gl.maximum(peak, gl.max(scores, 1))
        weights, fade = gl.exp2(scores - higher[:, None]), gl.exp2(peak - higher)
        peak, total = higher, total * fade + gl.sum(weights, 1)
        acc *= _across(fade)
        values = (stages.index(4 * stage), stages.index(4 * stage + 1))
        acc = finished((operands.start_product(operands.as_left(weights, C), values, acc),))[0]
        mbarrier.arrive(free.index(stage))
    return acc * _across(1 / total), peak + gl.log2(total)


@gluon.jit
def _across(by_probe: gl.tensor) -> gl.tensor:
    return gl.convert_layout(by_probe, gl.SliceLayout(1, acc_layout(C)), True)[:, None]


@gluon.jit
def _drain(
    ring: gl.tuple, probes: gl.tensor, out: gl.tuple, tasks: gl.tensor, J: gl.tensor, RUNS: gl.constexpr
) -> None:
    mixed, totals = out
    kept = operands.allocate(PROBES, C)
    start, end = share_of(tasks)
    follow_previous_kernel()
    for some in range(start // RUNS, gl.cdiv(end, RUNS)):
        first = gl.cast(some, gl.int64) * PROBES
        synchronize()
        for part in gl.static_range(2):
            kept.index(part).store(
                gl.load(probes + (first + (first // J + part) * J) * C + _places(PROBES, C))
            )
        fence_async_shared()
        synchronize()
        for run in range(gl.maximum(start - some * RUNS, 0), gl.minimum(end - some * RUNS, RUNS)):
            means, logs = _mix_run(ring, kept)
            places = rows_of(PROBES, acc_layout(C)) * (RUNS * C) + columns_of(C, acc_layout(C))
            gl.store(mixed + (first * RUNS + run) * C + places, means)
            gl.store(totals + first * RUNS + run + gl.arange(0, PROBES, logs.type.layout) * RUNS, logs)


@gluon.jit(do_not_specialize=["tasks", "J"])
def hopper_to_image_kernel(
    probes: gl.tensor,
    image: gl.tuple,
    out: gl.tuple,
    tasks: int,
    J: int,
    RUNS: gl.constexpr,
) -> None:
    """A task is one run for 64 of a prompt's J probes."""
    ring = (gl.allocate_shared_memory(gl.float16, [8, _STEP, C], swizzled(C)), barriers(2, 1), barriers(2, 1))
    fence_async_shared()
    gl.warp_specialize(
        [
            (_drain, (ring, probes, out, tasks, J, RUNS)),
            (_feed, (ring, image, tasks, J, gl.constexpr(0), RUNS)),
            (_feed, (ring, image, tasks, J, gl.constexpr(1), RUNS)),
        ],
        [4, 4],
        [152, 152],
    )
    retire(ring[1:])


def _mix_runs(probes: Tensor, image: Image) -> portable.Runs:
    tokens, width = image.positions.shape
    if not suits(tokens, width) or tokens % _RUN.value:
        return portable.mix_runs(probes, image)
    runs = tokens // _RUN.value
    out = portable.Runs.empty(probes, runs)
    tasks = out.totals.numel() // PROBES.value
    launch(
        hopper_to_image_kernel,
        (blocks_for(tasks, probes.device),),
        probes.device,
        *(probes, (*image, portable.pitch_of(image)), (*out,), tasks, probes.shape[2]),
        RUNS=runs,
    )
    return out


attend_to_image = partial(portable.attend_to_image, mix=_mix_runs)
