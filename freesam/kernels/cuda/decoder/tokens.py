"""The prompt-token side of the mask decoder: few rows, so many small tiles."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from freesam.kernels import decoder_operands
from freesam.kernels.cuda.launch import launch
from freesam.kernels.cuda.tiles import Tile
from freesam.kernels.decoder_operands import Affine

_TILE = Tile(16, 32, 64, 4, 4)
_UNPLACED = tl.constexpr(decoder_operands.UNPLACED)


@triton.jit
def embed_kernel(
    prompts: tl.tensor, frequencies: tl.tensor, table: tl.tensor, out: tl.tensor, HALF: tl.constexpr
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, HALF)
    x, y = 2 * tl.load(prompts + 4 * token) - 1, 2 * tl.load(prompts + 4 * token + 1) - 1
    kind = tl.load(prompts + 4 * token + 2).to(tl.int32)
    angles = 6.283185307179586 * (
        x * tl.load(frequencies + columns) + y * tl.load(frequencies + HALF + columns)
    )
    for half in tl.static_range(2):
        place = tl.cos(angles) if half else tl.sin(angles)
        learned = tl.where(kind >= 0, tl.load(table + (2 * tl.maximum(kind, 0) + half) * HALF + columns), 0.0)
        tl.store(out + (2 * token + half) * HALF + columns, tl.where(kind < _UNPLACED, place, 0.0) + learned)


def embed(prompts: Tensor, frequencies: Tensor, table: Tensor) -> Tensor:
    out = table.new_empty((*prompts.shape[:2], table.shape[1]))
    grid = (prompts.shape[:2].numel(),)
    launch(embed_kernel, grid, _TILE, prompts, frequencies, table, out, HALF=frequencies.shape[1])
    return out


# The options are run-time values, so that the decoder's layers share a few compilations.
@triton.jit(do_not_specialize=["M", "N", "adding", "rectifies", "has_residual"])
def project_kernel(
    inputs: tl.tuple,
    weights: tl.tuple,
    biases: tl.tuple,
    add: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    pitch: int,
    M: int,
    N: int,
    K: int,
    adding: int,
    rectifies: int,
    has_residual: int,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    layer = tl.program_id(2)
    x, weight, bias = inputs[0], weights[0], biases[0]
    for i in tl.static_range(1, len(inputs)):
        if layer == i:
            x, weight, bias = inputs[i], weights[i], biases[i]
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    acc = tl.zeros((ROWS, COLUMNS), tl.float32)
    # Row limits in place of scalar masks, which Triton 3.9's interpreter refuses.
    added_rows, residual_rows = tl.where(layer < adding, M, 0), tl.where(has_residual != 0, M, 0)
    for start in range(0, K, STEP):
        depth = start + tl.arange(0, STEP)
        left = tl.load(x + rows * pitch + depth[None, :], (rows < M) & (depth[None, :] < K), 0.0)
        left += tl.load(add + rows * K + depth[None, :], (rows < added_rows) & (depth[None, :] < K), 0.0)
        right = tl.load(weight + columns * K + depth[:, None], (columns < N) & (depth[:, None] < K), 0.0)
        acc += tl.dot(left, right, input_precision="tf32x3")  # these rows need fp32's range
    acc += tl.load(bias + columns, columns < N, 0.0)
    acc = tl.where((rectifies != 0) & (acc < 0), 0.0, acc)
    acc += tl.load(residual + rows * N + columns, (rows < residual_rows) & (columns < N), 0.0)
    tl.store(out + (layer * M + rows) * N + columns, acc, (rows < M) & (columns < N))


def project(
    inputs: Sequence[Tensor],
    layers: Sequence[Affine],
    *,
    add: Tensor | None = None,
    adding: int = 0,
    relu: bool = False,
    residual: Tensor | None = None,
) -> Sequence[Tensor]:
    x = inputs[0]
    (n, k), m = layers[0].weight.shape, x.shape[:-1].numel()
    out = x.new_empty((len(layers), *x.shape[:-1], n))
    launch(
        project_kernel,
        (triton.cdiv(m, _TILE.m), triton.cdiv(n, _TILE.n), len(layers)),
        _TILE,
        *(tuple(inputs), *zip(*layers, strict=True), x if add is None else add),
        *(out if residual is None else residual, out, x.stride(-2)),
        *(m, n, k, 0 if add is None else adding, int(relu), int(residual is not None)),
        ROWS=_TILE.m,
        COLUMNS=_TILE.n,
        STEP=_TILE.k,
    )
    return out.unbind()


@triton.jit(do_not_specialize=["T"])
def among_tokens_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    prompts: tl.tensor,
    out: tl.tensor,
    T: int,
    C: tl.constexpr,
    D: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    channels = tl.program_id(1) * D + tl.arange(0, D)
    query = tl.load(q + token * C + channels)[None, :]
    peak, total, mixed = -1e30, 0.0, tl.zeros((D,), tl.float32)
    for first in range(0, T, 8):
        others = token // T * T + first + tl.arange(0, 8)
        places = others[:, None] * C + channels[None, :]
        scores = tl.sum(tl.load(k + places) * query, 1) * D**-0.5 + tl.load(prompts + 4 * others + 3)
        higher = tl.maximum(peak, tl.max(scores, 0))
        weights, fade = tl.exp(scores - higher), tl.exp(peak - higher)
        mixed = mixed * fade + tl.sum(weights[:, None] * tl.load(v + places), 0)
        peak, total = higher, total * fade + tl.sum(weights, 0)
    tl.store(out + token * C + channels, mixed / total)


def attend_among_tokens(q: Tensor, k: Tensor, v: Tensor, prompts: Tensor, heads: int) -> Tensor:
    (batch, count, width), out = q.shape, q.new_empty(q.shape)
    grid, tile = (batch * count, heads), _TILE._replace(warps=1)
    launch(among_tokens_kernel, grid, tile, q, k, v, prompts, out, count, C=width, D=width // heads)
    return out
