"""Layers over many narrow rows, as in Hiera's first stages. They are bound by memory, so a program keeps its
rows on the chip, normalises them there, and streams the weights past them.

A row is held as an attention head is: as two powers of two, `head` and `tail`.
"""

import triton
import triton.language as tl
from torch import Tensor

from freesam.kernels.cuda.launch import follow_previous_kernel, launch, launch_early, tile_for
from freesam.kernels.cuda.numerics import gelu
from freesam.kernels.cuda.softmax import dot_scores, load_heads, split_head
from freesam.kernels.cuda.tiles import Tile
from freesam.kernels.operands import Norm, Weight

WIDEST = 288


@triton.jit
def _vector(pointer: tl.tensor, START: tl.constexpr, SIZE: tl.constexpr, K: tl.constexpr) -> tl.tensor:
    channel = START + tl.arange(0, SIZE)[None, :]
    return tl.load(pointer + channel, channel < K, 0.0)


@triton.jit
def _normalised(
    rows: tl.tensor, norm: tl.tuple, K: tl.constexpr, HEAD: tl.constexpr, TAIL: tl.constexpr
) -> tl.tuple:
    """The LayerNorm of the K channels at each pointer of `rows`."""
    weight, bias, eps = norm
    head, tail = load_heads(rows, None, K, HEAD, TAIL)
    dtype: tl.constexpr = head.dtype
    head, tail = head.to(tl.float32), tail.to(tl.float32)
    mean = tl.sum(head, 1, keep_dims=True)
    if TAIL > 0:
        mean += tl.sum(tail, 1, keep_dims=True)
    mean /= K
    head = tl.where(tl.arange(0, HEAD)[None, :] < K, head - mean, 0.0)
    squares = tl.sum(head * head, 1, keep_dims=True)
    if TAIL > 0:
        tail = tl.where(HEAD + tl.arange(0, TAIL)[None, :] < K, tail - mean, 0.0)
        squares += tl.sum(tail * tail, 1, keep_dims=True)
    inverse = tl.rsqrt(squares / K + eps)
    head = head * inverse * _vector(weight, 0, HEAD, K) + _vector(bias, 0, HEAD, K)
    if TAIL > 0:
        tail = tail * inverse * _vector(weight, HEAD, TAIL, K) + _vector(bias, HEAD, TAIL, K)
    return head.to(dtype), tail.to(dtype)


@triton.jit
def _affine(
    x: tl.tuple,
    weight: tl.tensor,
    bias: tl.tensor,
    column: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    TAIL: tl.constexpr,
) -> tl.tensor:
    """These columns of a linear layer's output. Those from N on are zero."""
    inside = None
    if tl.constexpr(N) % column.shape[0] != 0:
        inside = column < N
    y = dot_scores(x, load_heads(weight + column * K, inside, K, x[0].shape[1], TAIL), TAIL)
    return y + tl.load(bias + column, column < N, 0.0)[None, :]


@triton.jit
def norm_linear_kernel(
    x: tl.tensor,
    norm: tl.tuple,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    M: int,
    N: tl.constexpr,
    K: tl.constexpr,
    POOLED_WIDTH: tl.constexpr,
    HEAD: tl.constexpr,
    TAIL: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """With a POOLED_WIDTH, the rows are a grid of twice that width, and are read patch by 2 x 2 patch."""
    follow_previous_kernel(EARLY)
    PATCH: tl.constexpr = 4 if POOLED_WIDTH else 1
    row = tl.minimum(tl.program_id(0) * BM + tl.arange(0, BM), M - 1)
    if POOLED_WIDTH:
        line = row // (4 * POOLED_WIDTH) * 2 + row // 2 % 2
        row = (line * POOLED_WIDTH + row // 4 % POOLED_WIDTH) * 2 + row % 2
    rows = _normalised(x + row.to(tl.int64) * K, norm, K, HEAD, TAIL)
    result = (tl.program_id(0).to(tl.int64) * (BM // PATCH) + tl.arange(0, BM // PATCH))[:, None]
    for first in range(0, N, BN):
        column = first + tl.arange(0, BN)
        y = _affine(rows, weight, bias, column, N, K, TAIL)
        if POOLED_WIDTH:
            y = tl.max(tl.reshape(y, (BM // 4, 4, BN)), 1)
        tl.store(out + result * N + column[None, :], y, (result < M // PATCH) & (column[None, :] < N))


@triton.jit
def _add_product(
    total: tl.tensor,
    hidden: tl.tensor,
    columns: tl.tensor,
    inside: tl.tensor,
    START: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
) -> tl.tensor:
    """total + hidden @ weight[START:].T, for pointers to the weight's first row."""
    channel = START + tl.arange(0, total.shape[1])[None, :]
    if START + total.shape[1] <= K and tl.constexpr(N) % hidden.shape[1] == 0:
        weights = tl.load(columns[:, None] + channel * N)
    else:
        weights = tl.load(columns[:, None] + channel * N, inside[:, None] & (channel < K), 0.0)
    return tl.dot(hidden, weights, total, input_precision="ieee")


@triton.jit
def _store_sum(
    total: tl.tensor,
    x: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    row: tl.tensor,
    M: int,
    START: tl.constexpr,
    K: tl.constexpr,
) -> None:
    channel = START + tl.arange(0, total.shape[1])[None, :]
    place, inside = row[:, None] * K + channel, (row[:, None] < M) & (channel < K)
    if bias is not None:
        total += _vector(bias, START, total.shape[1], K)
    tl.store(out + place, total + tl.load(x + place, inside), inside)


@triton.jit
def mlp_kernel(
    x: tl.tensor,
    norm: tl.tuple,
    first: tl.tensor,
    first_bias: tl.tensor,
    second: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    M: int,
    RELU: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    HEAD: tl.constexpr,
    TAIL: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """BN of the N hidden channels at a time, from the first matmul's registers into the second."""
    follow_previous_kernel(EARLY)
    row = tl.program_id(0).to(tl.int64) * BM + tl.arange(0, BM)
    rows = _normalised(x + tl.minimum(row, M - 1) * K, norm, K, HEAD, TAIL)
    head = tl.zeros((BM, HEAD), tl.float32)
    tail = tl.zeros((BM, TAIL if TAIL > 0 else 16), tl.float32)
    for start in range(0, N, BN):
        column = start + tl.arange(0, BN)
        hidden = _affine(rows, first, first_bias, column, N, K, TAIL)
        hidden = (tl.maximum(hidden, 0.0) if RELU else gelu(hidden, False)).to(x.dtype.element_ty)
        head = _add_product(head, hidden, second + column, column < N, 0, N, K)
        if TAIL > 0:
            tail = _add_product(tail, hidden, second + column, column < N, HEAD, N, K)
    _store_sum(head, residual, bias, out, row, M, 0, K)
    if TAIL > 0:
        _store_sum(tail, residual, bias, out, row, M, HEAD, K)


@triton.jit
def stem_kernel(
    images: tl.tensor,
    weight: tl.tensor,
    added: tl.tensor,
    out: tl.tensor,
    H: tl.constexpr,
    W: tl.constexpr,
    N: tl.constexpr,
    HEAD: tl.constexpr,
    TAIL: tl.constexpr,
    BM: tl.constexpr,
) -> None:
    token = tl.program_id(0) * BM + tl.arange(0, BM)
    image, tap = tl.program_id(1).to(tl.int64), tl.arange(0, 64)
    y = (token // W * 4 - 4)[:, None] + tap[None, :] // 8
    x = (token % W * 4 - 4)[:, None] + tap[None, :] % 8
    pixels = images + image * (48 * H * W) + y * (4 * W) + x
    head = tl.zeros((BM, HEAD), tl.float32)
    tail = tl.zeros((BM, TAIL if TAIL > 0 else 16), tl.float32)
    for colour in range(3):
        patches = tl.load(pixels + colour * (16 * H * W), (y >= 0) & (y < 4 * H) & (x >= 0), 0.0)
        head = _add_product(head, patches, weight + colour * 64 + tap, tap < 64, 0, 192, N)
        if TAIL > 0:
            tail = _add_product(tail, patches, weight + colour * 64 + tap, tap < 64, HEAD, 192, N)
    out += image * (H * W * N)
    _store_sum(head, added, None, out, token, H * W, 0, N)
    if TAIL > 0:
        _store_sum(tail, added, None, out, token, H * W, HEAD, N)


def _plan(kind: str, x: Tensor) -> tuple[tuple[int], Tile, dict[str, int]]:
    """The grid, the tile and the constants for rows x [..., K]."""
    width = x.shape[-1]
    (head, tail), tile = split_head(width), tile_for(f"{kind}_{144 if width <= 144 else WIDEST}", x.device)
    constants = {"M": x.numel() // width, "K": width, "HEAD": head, "TAIL": tail, "BM": tile.m, "BN": tile.n}
    return (triton.cdiv(constants["M"], tile.m),), tile, constants


def norm_linear(x: Tensor, norm: Norm, weight: Weight, bias: Tensor, *, pooled: bool = False) -> Tensor:
    rows = (len(x), x.shape[1] // 2, x.shape[2] // 2) if pooled else x.shape[:-1]
    out, (grid, tile, constants) = x.new_empty((*rows, len(bias))), _plan("norm_linear", x)
    operands = x.contiguous(), tuple(norm), weight.values, bias, out
    launch_early(
        norm_linear_kernel,
        grid,
        tile,
        *operands,
        N=len(bias),
        POOLED_WIDTH=rows[2] if pooled else 0,
        **constants,
    )
    return out


def mlp(
    x: Tensor,
    norm: Norm,
    first: Weight,
    first_bias: Tensor,
    second: Weight,
    bias: Tensor,
    *,
    relu: bool = False,
    residual: Tensor | None = None,
) -> Tensor:
    out, (grid, tile, constants) = x.new_empty(x.shape), _plan("mlp", x)
    x = x.contiguous()
    added = x if residual is None else residual.contiguous()
    operands = x, tuple(norm), first.values, first_bias, second.values, bias, added, out
    launch_early(mlp_kernel, grid, tile, *operands, RELU=relu, N=len(first_bias), **constants)
    return out


def stem(images: Tensor, weight: Tensor, added: Tensor) -> Tensor:
    (height, width, channels), out = added.shape, images.new_empty((len(images), *added.shape))
    (head, tail), tile = split_head(channels), tile_for(f"stem_{8 * images.element_size()}", images.device)
    launch(
        stem_kernel,
        (triton.cdiv(height * width, tile.m), len(images)),
        tile,
        *(images.contiguous(), weight.contiguous(), added, out),
        H=height,
        W=width,
        N=channels,
        HEAD=head,
        TAIL=tail,
        BM=tile.m,
    )
    return out
