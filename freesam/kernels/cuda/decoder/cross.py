"""Cross-attention between the prompt tokens and the image tokens, in both directions.

With the image projections folded into the prompt tokens, each (head, prompt token) pair becomes one "probe",
a vector as wide as an image token. A program takes 64 probes at a time.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, Self

import torch
import triton
import triton.language as tl
from torch import Tensor

from freesam.kernels.cuda.decoder.folding import fold
from freesam.kernels.cuda.decoder.split import load_split, split, split_dot
from freesam.kernels.cuda.launch import launch
from freesam.kernels.cuda.tiles import Tile
from freesam.kernels.decoder_operands import Affine, Image
from freesam.kernels.operands import Norm

_TO_IMAGE = Tile(128, 64, 32, 4, 1)  # image tokens, probes and channels at a time
_TO_TOKENS = Tile(64, 64, 32, 4, 2)


class Runs(NamedTuple):
    """What each probe has read from each run of image tokens."""

    mixed: Tensor  # [probes, runs, C]: the softmax-weighted mean
    totals: Tensor  # [probes, runs]: the log of the weights' sum

    @classmethod
    def empty(cls, probes: Tensor, runs: int) -> Self:
        batch, _, rows, width = probes.shape
        shapes = (batch * rows, runs, width), (batch * rows, runs)
        return cls._make(probes.new_empty(shape, dtype=torch.float32) for shape in shapes)


class Folded(NamedTuple):
    """The prompts' side of the image's attention to them."""

    probes: Tensor  # [B, 2, J, C], as from `fold`
    shifts: Tensor  # [B, J]
    values: Tensor  # [B, 2, J, C]
    prompts: Tensor  # [B, T, 4]


@triton.jit
def to_image_kernel(
    probes: tl.tensor,
    image_tokens: tl.tensor,
    positions: tl.tensor,
    mixed: tl.tensor,
    totals: tl.tensor,
    pitch: int,
    J: int,
    N: tl.constexpr,
    C: tl.constexpr,
    BLOCK: tl.constexpr,
    PROBES: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    run, prompt = tl.program_id(0), tl.program_id(2).to(tl.int64)
    probe = tl.program_id(1) * PROBES + tl.arange(0, PROBES)
    token = run * BLOCK + tl.arange(0, BLOCK)
    channels = tl.arange(0, STEP)[None, :]
    places = tl.minimum(token, N - 1)[:, None] * C + channels
    image_tokens += prompt * pitch
    probes += (prompt * 2 * J + probe[:, None]) * C + channels
    scores = tl.zeros((PROBES, BLOCK), tl.float32)
    for start in range(0, C, STEP):
        keys = split(tl.trans(tl.load(image_tokens + places + start) + tl.load(positions + places + start)))
        scores = split_dot(load_split(probes + start, J * C), keys, scores)
    scores = tl.where(token[None, :] < N, scores, float("-inf"))
    peak = tl.max(scores, 1)
    weights = tl.exp2(scores - peak[:, None])
    total = tl.sum(weights, 1)
    row = (prompt * J + probe) * tl.num_programs(0) + run
    tl.store(totals + row, peak + tl.log2(total))
    parts = split(weights)
    for start in range(0, C, STEP):
        acc = split_dot(
            parts, split(tl.load(image_tokens + places + start)), tl.zeros((PROBES, STEP), tl.float32)
        )
        tl.store(mixed + row[:, None] * C + channels + start, acc * (1 / total)[:, None])


@triton.jit(do_not_specialize=["T"])
def merge_runs_kernel(
    mixed: tl.tensor,
    totals: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    T: int,
    C: tl.constexpr,
    HEADS: tl.constexpr,
    D: tl.constexpr,
    RUNS: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    """One probe's mean over all runs, through its head's rows of the value projection."""
    probe = tl.program_id(0).to(tl.int64)
    run, channels = tl.arange(0, SPAN), tl.arange(0, C)[None, :]
    run_weights = tl.load(totals + probe * RUNS + run, run < RUNS, float("-inf"))
    run_weights = tl.exp2(run_weights - tl.max(run_weights, 0))
    means = tl.load(mixed + (probe * RUNS + run[:, None]) * C + channels, run[:, None] < RUNS, 0.0)
    mean = tl.sum(means * run_weights[:, None], 0) / tl.sum(run_weights, 0)
    rows = probe // T % HEADS * D + tl.arange(0, D)
    values = tl.sum(tl.load(weight + rows[:, None] * C + channels) * mean[None, :], 1) + tl.load(bias + rows)
    tl.store(out + (probe // (HEADS * T) * T + probe % T) * HEADS * D + rows, values)


def pitch_of(image: Image) -> int:
    return 0 if len(image.tokens) == 1 else image.tokens.stride(0)


def _scale(size: int) -> float:
    return math.log2(math.e) / math.sqrt(size)


def mix_runs(probes: Tensor, image: Image) -> Runs:
    (batch, _, rows, width), n, tile = probes.shape, image.positions.shape[0], _TO_IMAGE
    runs = triton.cdiv(n, tile.m)
    out = Runs.empty(probes, runs)
    launch(
        to_image_kernel,
        (runs, rows // tile.n, batch),
        tile,
        *(probes, *image, *out, pitch_of(image), rows),
        N=n,
        C=width,
        BLOCK=tile.m,
        PROBES=tile.n,
        STEP=tile.k,
    )
    return out


def attend_to_image(
    q: Tensor,
    image: Image,
    key: Affine,
    value: Affine,
    heads: int,
    mix: Callable[[Tensor, Image], Runs] = mix_runs,
) -> Tensor:
    _, count, inner = q.shape
    mixed, totals = mix(fold(q, *key, heads, _scale(inner // heads))[0], image)
    probes, runs, width = mixed.shape
    out = q.new_empty(q.shape)
    launch(
        merge_runs_kernel,
        (probes,),
        _TO_IMAGE,
        *(mixed, totals, *value, out, count),
        C=width,
        HEADS=heads,
        D=inner // heads,
        RUNS=runs,
        SPAN=triton.next_power_of_2(runs),
    )
    return out


@triton.jit
def to_tokens_kernel(
    probes: tl.tensor,
    shifts: tl.tensor,
    values: tl.tensor,
    prompts: tl.tensor,
    image_tokens: tl.tensor,
    positions: tl.tensor,
    bias: tl.tensor,
    norm_weight: tl.tensor,
    norm_bias: tl.tensor,
    eps: float,
    out: tl.tensor,
    pitch: int,
    N: tl.constexpr,
    C: tl.constexpr,
    T: tl.constexpr,
    J: tl.constexpr,
    BLOCK: tl.constexpr,
    PROBES: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    prompt, top = tl.program_id(1).to(tl.int64), tl.program_id(0) * BLOCK
    token, channels = (top + tl.arange(0, BLOCK))[:, None], tl.arange(0, STEP)
    places = tl.minimum(token, N - 1) * C + channels[None, :]
    image_tokens += prompt * pitch
    out += prompt * N * C
    # Whole rows of accumulators would not fit in registers, so they wait for the norm in `out` (in L2).
    addends = image_tokens
    for first in range(0, J, PROBES):
        probe = first + tl.arange(0, PROBES)
        rows = (prompt * 2 * J + probe) * C
        scores = tl.zeros((BLOCK, PROBES), tl.float32)
        for start in range(0, C, STEP):
            queries = split(tl.load(image_tokens + places + start) + tl.load(positions + places + start))
            keys = load_split(probes + rows[None, :] + channels[:, None] + start, J * C)
            scores = split_dot(queries, keys, scores)
        shift = tl.load(shifts + prompt * J + probe) + tl.load(prompts + 4 * (prompt * T + probe % T) + 3)
        by_head = tl.reshape(scores + shift[None, :], (BLOCK, PROBES // T, T))
        weights = tl.exp2(by_head - tl.max(by_head, 2, keep_dims=True))
        parts = split(tl.reshape(weights * (1 / tl.sum(weights, 2, keep_dims=True)), (BLOCK, PROBES)))
        for start in range(0, C, STEP):
            right = load_split(values + rows[:, None] + channels[None, :] + start, J * C)
            acc = split_dot(parts, right, tl.zeros((BLOCK, STEP), tl.float32))
            tl.store(out + places + start, acc + tl.load(addends + places + start), token < N)
        addends = out
        tl.debug_barrier()
    whole = tl.arange(0, C)[None, :]
    for start in range(0, BLOCK, 16):
        some = (top + start + tl.arange(0, 16))[:, None]
        x = tl.load(out + some * C + whole, some < N, 0.0) + tl.load(bias + whole)
        x -= tl.sum(x, 1, keep_dims=True) / C
        x *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / C + eps)
        tl.store(
            out + some * C + whole, x * tl.load(norm_weight + whole) + tl.load(norm_bias + whole), some < N
        )


def update_image(folded: Folded, image: Image, bias: Tensor, norm: Norm, out: Tensor) -> None:
    (batch, n, width), tile = out.shape, _TO_TOKENS
    launch(
        to_tokens_kernel,
        (triton.cdiv(n, tile.m), batch),
        tile,
        *(*folded, *image, bias, *norm, out, pitch_of(image)),
        N=n,
        C=width,
        T=folded.prompts.shape[1],
        J=folded.probes.shape[2],
        BLOCK=tile.m,
        PROBES=tile.n,
        STEP=tile.k,
    )


def attend_to_tokens(
    image: Image,
    k: Tensor,
    v: Tensor,
    prompts: Tensor,
    query: Affine,
    out: Affine,
    norm: Norm,
    heads: int,
    update: Callable[[Folded, Image, Tensor, Norm, Tensor], None] = update_image,
) -> Tensor:
    probes, shifts = fold(k, *query, heads, _scale(k.shape[2] // heads))
    values, _ = fold(v, out.weight.T, out.bias, heads, 1.0)
    updated = k.new_empty((len(k), *image.positions.shape))
    update(Folded(probes, shifts, values, prompts), image, out.bias, norm, updated)
    return updated
