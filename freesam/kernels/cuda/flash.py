"""Flash attention on separate q, k and v: plain, causal, or with a row term and a column term as its bias."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from freesam.kernels.cuda import splits
from freesam.kernels.cuda.launch import launch, tile_for
from freesam.kernels.cuda.softmax import absorb, dot_scores, finish, load_heads, split_head, start
from freesam.kernels.cuda.transpose import transposed

# How the bias reaches the scores.
NONE = tl.constexpr(0)
GATHER = tl.constexpr(1)  # read for every score: any grid
ONE_HOT = tl.constexpr(2)  # a matmul with the keys' one-hot rows and columns: grids up to 16 x 16
ROWS = tl.constexpr(3)  # a tile is one row of the grid, so its column terms never change


@triton.jit
def _chained_scores(
    queries: tl.tensor, keys: tl.tensor, pitch: tl.tensor, inside: tl.tensor, scale: float, D: tl.constexpr
) -> tl.tensor:
    """(q * scale) @ k.T as one chain of fp32 multiply-adds along D, for k stored transposed.

    That is how cuBLAS rounds. Logits in the hundreds are 1e-4 apart by any other order of summing.
    """
    total = tl.zeros((queries.shape[0], keys.shape[0]), tl.float32)
    for first in range(0, D, 16):
        channel = first + tl.arange(0, 16)
        q = tl.load(queries[:, None] + channel[None, :], channel[None, :] < D, 0.0)
        k = tl.load(keys[None, :] + channel[:, None] * pitch, (channel[:, None] < D) & inside[None, :], 0.0)
        total = tl.dot(q * scale, k, total, input_precision="ieee")
    return total


@triton.jit
def _step(
    state: tl.tuple,
    query_side: tl.tuple,
    source: tl.tuple,
    bias: tl.tuple,
    first: tl.tensor,
    scale: float,
    BN: tl.constexpr,
    MASKED: tl.constexpr,
    CAUSAL: tl.constexpr,
    BIAS: tl.constexpr,
    SW: tl.constexpr,
    D: tl.constexpr,
    HEAD: tl.constexpr,
    TAIL: tl.constexpr,
) -> tl.tuple:
    """Process BN keys, starting at `first`."""
    q, queries, query = query_side
    k, v, k_pitch, v_pitch, T = source
    by_row, by_column, held, one_hot = bias
    key = first + tl.arange(0, BN)
    inside = None
    if MASKED:
        inside = key < T
    if k.dtype.element_ty == tl.float32:
        scores = _chained_scores(queries, k + key, k_pitch.to(tl.int64), key < tl.cdiv(T, 16) * 16, scale, D)
        scale = 1.0
    else:
        keys = k + first.to(tl.int64) * k_pitch + tl.arange(0, BN) * k_pitch
        scores = dot_scores(q, load_heads(keys, inside, D, HEAD, TAIL), TAIL)
    by_query = tl.zeros(query.shape, tl.float32)
    if BIAS == GATHER:
        at = tl.minimum(key, T - 1)[None, :]
        scores = scores * scale + tl.load(by_row[:, None] + at // SW).to(tl.float32)
        scores += tl.load(by_column[:, None] + at % SW).to(tl.float32)
    elif BIAS == ONE_HOT:
        places = tl.load(one_hot + key[:, None] * 32 + tl.arange(0, 32)[None, :])
        scores = scores * scale + tl.dot(held, tl.trans(places))
    elif BIAS == ROWS:
        scores = scores * scale + held
        by_query = tl.load(by_row + first // SW).to(tl.float32)
    if BIAS != NONE:
        scale = 1.0
    if MASKED:
        seen = key[None, :] < T
        if CAUSAL:
            seen &= key[None, :] <= query[:, None]
        scores = tl.where(seen, scores, float("-inf"))
    values = v + first.to(tl.int64) * v_pitch + tl.arange(0, BN) * v_pitch
    return absorb(state, ((scores, by_query, load_heads(values, inside, D, HEAD, TAIL)),), scale, TAIL)


@triton.jit
def flash_attention_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    by_row: tl.tensor,
    by_column: tl.tensor,
    one_hot: tl.tensor,
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    out_strides: tl.tuple,
    heads: int,
    N: int,
    T: int,
    scale: float,
    CAUSAL: tl.constexpr,
    BIAS: tl.constexpr,
    SH: tl.constexpr,
    SW: tl.constexpr,
    D: tl.constexpr,
    HEAD: tl.constexpr,
    TAIL: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    LAST: tl.constexpr,
    SPLIT: tl.constexpr,
) -> None:
    tiles = tl.cdiv(N, BM)
    if CAUSAL:  # the longest rows of every head first, so that the short ones fill the end
        pairs = tl.num_programs(0) // tiles
        pair, tile = tl.program_id(0) % pairs, tiles - 1 - tl.program_id(0) // pairs
    else:
        pair, tile = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    batch, head = (pair // heads).to(tl.int64), (pair % heads).to(tl.int64)
    query = tile * BM + tl.arange(0, BM)
    row = tl.minimum(query, N - 1).to(tl.int64)
    queries = q + batch * q_strides[0] + head * q_strides[1] + row * q_strides[2]
    k += batch * k_strides[0] + head * k_strides[1]
    v += batch * v_strides[0] + head * v_strides[1]
    flat = pair.to(tl.int64) * N + row
    held = 0
    if BIAS != NONE:
        by_row += flat * SH
        by_column += flat * SW
    if BIAS == ONE_HOT:
        slot = tl.arange(0, 32)[None, :]
        held = tl.load(by_row[:, None] + slot, slot < SH, 0.0)
        held += tl.load(by_column[:, None] + slot - 16, (slot >= 16) & (slot < 16 + SW), 0.0)
        held = tl.maximum(held, -65504.0).to(held.dtype)  # -inf would meet the zeros and give NaN
    elif BIAS == ROWS:
        held = tl.load(by_column[:, None] + tl.arange(0, BN)[None, :]).to(tl.float32)

    query_side = (load_heads(queries, None, D, HEAD, TAIL), queries, query)
    source = (k, v, k_strides[2], v_strides[2], T)
    bias = (by_row, by_column, held, one_hot)
    state = start(BM, HEAD, TAIL)
    unmasked = (tl.minimum(T, tile * BM) if CAUSAL else T) // BN * BN
    begin = 0
    if SPLIT:  # `out` and `lse` then have a leading axis of splits
        begin, unmasked = splits.share_of(T, BN)
        earlier = tl.program_id(1).to(tl.int64) * (tl.num_programs(0) // tiles) * N
        out += earlier * D
        lse += earlier
    for first in range(begin, unmasked, BN):
        first = tl.multiple_of(tl.cast(first, tl.int32), BN)
        state = _step(
            state, query_side, source, bias, first, scale, BN, False, False, BIAS, SW, D, HEAD, TAIL
        )
    if CAUSAL:
        for first in range(unmasked, tl.minimum(T, (tile + 1) * BM), BN):
            first = tl.multiple_of(tl.cast(first, tl.int32), BN)
            state = _step(
                state, query_side, source, bias, first, scale, BN, True, True, BIAS, SW, D, HEAD, TAIL
            )
    elif LAST > 0:
        # Outside a loop, one-hot rows would reuse k's buffer in another layout: `kernels/fit.py` has why not.
        HOW: tl.constexpr = GATHER if BIAS == ONE_HOT else BIAS
        if not SPLIT or tl.program_id(1) == tl.num_programs(1) - 1:
            state = _step(
                state, query_side, source, bias, unmasked, scale, LAST, True, False, HOW, SW, D, HEAD, TAIL
            )
    results = out + batch * out_strides[0] + head * out_strides[1] + row * out_strides[2]
    finish(state, results, query < N, None, D, TAIL)
    tl.store(lse + flat, state[0] + tl.log(state[1]), query < N)


@functools.cache
def one_hot_places(width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """[256, 32]: each key's row, then its column, on a grid up to 16 wide, as one-hot vectors."""
    with torch.inference_mode(False):
        key, place = torch.arange(256, device="cpu")[:, None], torch.arange(16, device="cpu")
        return torch.cat([key // width == place, key % width == place], 1).to(device, dtype)


def _kind(dtype: torch.dtype, size: int, grid: tuple[int, int] | None) -> tuple[str, tl.constexpr]:
    """The kind of tile, and how the bias gets in."""
    general = NONE if grid is None else GATHER
    if dtype == torch.float32:
        return "flash_fp32" if size <= 128 else "flash_fp32_256", general
    if size > 128:
        return "flash_256", general
    if grid is not None and max(grid) <= 16:
        return "flash_window", ONE_HOT
    if grid is not None and grid[1] == 64:
        # With ViT-H's 80 channels, a limit on the registers lets a third block fit on an SM.
        return "flash_grid_80" if size == 80 else "flash_grid", ROWS
    if grid is not None:
        return "flash_grid", GATHER
    return "flash_64" if size <= 64 else "flash_128", NONE


def _rows_in_reach(x: Tensor) -> Tensor:
    """x with unit stride along D, and a tile's row offsets small enough for 32 bits."""
    return x if x.stride(3) == 1 and x.stride(2) < 1 << 23 else x.clone(memory_format=torch.contiguous_format)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    *,
    bias: tuple[Tensor, Tensor] | None = None,
    causal: bool = False,
    rounded: bool = False,
) -> tuple[Tensor, Tensor]:
    (batch, heads, n, size), t = q.shape, k.shape[2]
    if q.stride(1) < q.stride(2):
        out = q.new_empty((batch, n, heads, size)).transpose(1, 2)
    else:
        out = q.new_empty(q.shape)
    lse = q.new_empty((batch, heads, n), dtype=torch.float32)
    if scale <= 0:
        q, scale = (-q, -scale) if scale else (q * 0, 1.0)
    q, v = _rows_in_reach(q), _rows_in_reach(v)
    # Multiply-adds read shared memory without bank conflicts only if the keys lie side by side.
    k = transposed(k) if q.dtype == torch.float32 else _rows_in_reach(k)
    grid = None if bias is None else (bias[0].shape[3], bias[1].shape[3])
    kind, mode = _kind(q.dtype, size, grid)
    tile, (sh, sw), (head, tail) = tile_for(kind, q.device), grid or (0, 0), split_head(size)
    keys, programs = sw if mode == ROWS else tile.n, heads * triton.cdiv(n, tile.m)
    count = 1 if causal or grid else splits.count_for(programs, t)
    parts = (out, lse) if count == 1 else [x.new_empty((count * batch, *x.shape[1:])) for x in (out, lse)]
    launch(
        flash_attention_kernel,
        (batch * programs, count),
        tile,
        *(q, k, v, *parts),
        *((None, None) if bias is None else (term.contiguous() for term in bias)),
        one_hot_places(sw, q.dtype, q.device) if mode == ONE_HOT else None,
        *(x.stride()[:3] for x in (q, k, v, parts[0])),
        *(heads, n, t, scale),
        CAUSAL=causal,
        BIAS=mode.value,
        SH=sh,
        SW=sw,
        D=size,
        HEAD=head,
        TAIL=tail,
        BM=tile.m,
        BN=keys,
        LAST=0 if causal or t % keys == 0 else max(16, triton.next_power_of_2(t % keys)),
        SPLIT=count > 1,
    )
    if count == 1:
        return out, lse
    merged, lse = splits.merge(*(x.unflatten(0, (count, batch)) for x in parts))
    return merged if out.is_contiguous() else out.copy_(merged), lse
