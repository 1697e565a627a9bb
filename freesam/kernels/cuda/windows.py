"""SAM's attention, straight from and to unwindowed buffers, with the position terms made in the kernel."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from freesam.kernels.cuda.launch import launch, tile_for
from freesam.kernels.cuda.softmax import absorb, finish, load_heads, products, split_head, start
from freesam.kernels.operands import Positions


@triton.jit
def _position_term(
    q: tl.tuple,
    table: tl.tensor,
    query_at: tl.tensor,
    key_at: tl.tensor,
    SIZE: tl.constexpr,
    SPAN: tl.constexpr,
    D: tl.constexpr,
    HEAD: tl.constexpr,
    TAIL: tl.constexpr,
) -> tl.tensor:
    """q[i] . table[query_at[i] - key_at[j] + SIZE - 1], and -inf for keys past the window."""
    distance = tl.arange(0, SPAN)
    by_distance = products(q, load_heads(table + distance * D, distance < 2 * SIZE - 1, D, HEAD, TAIL), TAIL)
    index = (query_at[:, None] - key_at[None, :] + SIZE - 1) & (SPAN - 1)
    return tl.where(key_at[None, :] < SIZE, tl.gather(by_distance, index, 1), float("-inf"))


@triton.jit
def grid_attention_kernel(
    qkv: tl.tensor,
    height_table: tl.tensor,
    width_table: tl.tensor,
    value_bias: tl.tensor,
    row_terms: tl.tensor,
    out: tl.tensor,
    scale: float,
    H: tl.constexpr,
    W: tl.constexpr,
    HEADS: tl.constexpr,
    SH: tl.constexpr,
    SW: tl.constexpr,
    PH: tl.constexpr,
    PW: tl.constexpr,
    D: tl.constexpr,
    HEAD: tl.constexpr,
    TAIL: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    # The window is SH x SW, or PH x PW in powers of two. A tile of keys is BN / PW whole rows of it, so the
    # column term is the same for every tile, and the row term is a number for each query and row.
    C: tl.constexpr = HEADS * D
    TILES: tl.constexpr = (SH * SW + BM - 1) // BM
    ACROSS: tl.constexpr = (W + SW - 1) // SW
    KEY_ROWS: tl.constexpr = BN // PW
    window = tl.program_id(0) // TILES
    first = tl.program_id(0) % TILES * BM
    top = window // ACROSS * SH
    left = window % ACROSS * SW
    # Queries are numbered over the part of the window that lies on the grid: padding asks nothing.
    height = tl.minimum(SH, H - top)
    width = tl.minimum(SW, W - left)
    if first >= height * width:
        return
    head = tl.program_id(1)
    corner = tl.program_id(2).to(tl.int64) * (H * W) + top * W + left
    qkv += corner * (3 * C) + head * D
    query = first + tl.arange(0, BM)
    asks = query < height * width
    token = query // width * W + query % width
    q = load_heads(qkv + token * (3 * C), asks, D, HEAD, TAIL)

    # A loop cannot index registers, so this program parks its PH x BM row terms in memory.
    program = (tl.program_id(2).to(tl.int64) * HEADS + head) * tl.num_programs(0) + tl.program_id(0)
    row_terms += program * (PH * BM) + tl.arange(0, BM)
    by_row = _position_term(q, height_table, query // width, tl.arange(0, PH), SH, 2 * PH, D, HEAD, TAIL)
    tl.store(row_terms[:, None] + tl.arange(0, PH)[None, :] * BM, by_row)
    key_row = tl.arange(0, BN) // PW
    key_column = tl.arange(0, BN) % PW
    by_column = _position_term(q, width_table, query % width, key_column, SW, 2 * PW, D, HEAD, TAIL)
    tl.debug_barrier()

    state = start(BM, HEAD, TAIL)
    keys = qkv + (key_row * W + key_column) * (3 * C) + C
    for row in range(0, SH, KEY_ROWS):
        on_grid = None
        if SW != PW or SH % KEY_ROWS != 0 or H % SH != 0 or W % SW != 0:
            on_grid = (row + key_row < height) & (key_column < width)
        scores = products(q, load_heads(keys, on_grid, D, HEAD, TAIL), TAIL) * scale + by_column
        by_query = tl.load(row_terms + row * BM)
        if KEY_ROWS > 1:
            by_key = tl.broadcast_to(by_query[:, None], (BM, BN))
            for below in tl.static_range(1, KEY_ROWS):
                by_key = tl.where(
                    key_row[None, :] == below, tl.load(row_terms + (row + below) * BM)[:, None], by_key
                )
            scores += by_key
            by_query = tl.zeros_like(by_query)
        state = absorb(state, scores, by_query, 1.0, load_heads(keys + C, on_grid, D, HEAD, TAIL), TAIL)
        keys += KEY_ROWS * W * 3 * C
    finish(state, out + (corner + token) * C + head * D, asks, value_bias + head * D, D, TAIL)


def grid_attention(
    qkv: Tensor, positions: Positions, scale: float, value_bias: Tensor, *, rounded: bool = False
) -> Tensor:
    batch, height, width, _, heads, size = qkv.shape
    sh, sw = positions.window
    ph, pw = (max(16, triton.next_power_of_2(side)) for side in (sh, sw))
    kind = "grid_32" if qkv.dtype == torch.float32 else "grid_window" if pw == 16 else "grid_global"
    tile = tile_for(kind, qkv.device)
    programs = triton.cdiv(height, sh) * triton.cdiv(width, sw) * triton.cdiv(sh * sw, tile.m)
    row_terms = qkv.new_empty((batch, heads, programs, ph, tile.m), dtype=torch.float32)
    out = qkv.new_empty((batch, height, width, heads * size))
    head, tail = split_head(size)
    launch(
        grid_attention_kernel,
        (programs, heads, batch),
        tile,
        qkv.contiguous(),
        *(table.to(qkv.dtype).contiguous() for table in (positions.height, positions.width)),
        *(value_bias, row_terms, out, scale),
        H=height,
        W=width,
        HEADS=heads,
        SH=sh,
        SW=sw,
        PH=ph,
        PW=pw,
        D=size,
        HEAD=head,
        TAIL=tail,
        BM=tile.m,
        BN=max(tile.n, pw),
    )
    return out
