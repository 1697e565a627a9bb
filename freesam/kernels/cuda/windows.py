"""SAM's attention, straight from and to unwindowed buffers, with the position terms made in the kernel."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from freesam.kernels.cuda.launch import launch, tile_for
from freesam.kernels.cuda.softmax import absorb, dot_scores, finish, load_heads, split_head, start
from freesam.kernels.operands import Positions

_HIDDEN = tl.constexpr(float("-inf"))  # the term of a key that lies past the window


@triton.jit
def _store_terms(
    q: tl.tuple,
    table: tl.tensor,
    query_at: tl.tensor,
    terms: tl.tensor,
    factor: float,
    STRIDE: tl.constexpr,
    SIZE: tl.constexpr,
    D: tl.constexpr,
    HEAD: tl.constexpr,
    TAIL: tl.constexpr,
) -> None:
    """Store factor * q[i] . table[query_at[i] - j + SIZE - 1], for keys' line j, at terms[i] + j * STRIDE."""
    for first in range(1 - SIZE, SIZE, 32):
        ahead = first + tl.arange(0, 32)
        lines = load_heads(table + (SIZE - 1 - ahead) * D, ahead < SIZE, D, HEAD, TAIL)
        key_at = query_at[:, None] + ahead[None, :]
        inside = (key_at >= 0) & (key_at < SIZE)
        tl.store(terms[:, None] + key_at * STRIDE, dot_scores(q, lines, TAIL) * factor, inside)


@triton.jit
def grid_attention_kernel(
    qkv: tl.tensor,
    height_table: tl.tensor,
    width_table: tl.tensor,
    value_bias: tl.tensor,
    terms: tl.tensor,
    out: tl.tensor,
    scale: float,
    H: tl.constexpr,
    W: tl.constexpr,
    HEADS: tl.constexpr,
    SH: tl.constexpr,
    SW: tl.constexpr,
    D: tl.constexpr,
    HEAD: tl.constexpr,
    TAIL: tl.constexpr,
    BM: tl.constexpr,
    KEY_ROWS: tl.constexpr,
    KEY_COLUMNS: tl.constexpr,
) -> None:
    # The window is SH x SW. The keys of one step are a patch of it, which moves down. Its column terms stay
    # the same and start the matmul's accumulator; its row terms are a number for each query and row.
    C: tl.constexpr = HEADS * D
    TILES: tl.constexpr = (SH * SW + BM - 1) // BM
    ACROSS: tl.constexpr = (W + SW - 1) // SW
    window = tl.program_id(0) // TILES
    first = tl.program_id(0) % TILES * BM
    top = window // ACROSS * SH
    left = window % ACROSS * SW
    # Queries are numbered over the part of the window that lies on the grid: padding has no queries.
    height = tl.minimum(SH, H - top)
    width = tl.minimum(SW, W - left)
    if first >= height * width:
        return
    head = tl.program_id(1)
    corner = tl.program_id(2).to(tl.int64) * (H * W) + top * W + left
    qkv += corner * (3 * C) + head * D
    query = first + tl.arange(0, BM)
    is_query = query < height * width
    token = query // width * W + query % width
    q = load_heads(qkv + token * (3 * C), is_query, D, HEAD, TAIL)

    # A loop cannot index registers, so this program stores its (SH + SW) x BM terms in memory.
    program = (tl.program_id(2).to(tl.int64) * HEADS + head) * tl.num_programs(0) + tl.program_id(0)
    terms += program * ((SH + SW) * BM)
    # Each is laid out so that neighbouring stores share a sector.
    row_terms = terms + tl.arange(0, BM)
    column_terms = terms + SH * BM + tl.arange(0, BM) * SW
    _store_terms(q, height_table, tl.minimum(query // width, SH - 1), row_terms, 1.0, BM, SH, D, HEAD, TAIL)
    _store_terms(q, width_table, query % width, column_terms, 1 / scale, 1, SW, D, HEAD, TAIL)
    tl.debug_barrier()

    state = start(BM, HEAD, TAIL)
    for column in range(0, SW, KEY_COLUMNS):
        key_column = column + tl.arange(0, KEY_COLUMNS)
        by_column = tl.load(column_terms[:, None] + key_column[None, :], key_column[None, :] < SW, _HIDDEN)
        for first_row in range(0, SH, KEY_ROWS):
            tiles = ()
            for below in tl.static_range(KEY_ROWS):
                row = first_row + below
                on_grid = None
                if SW % KEY_COLUMNS != 0 or SH % KEY_ROWS != 0 or H % SH != 0 or W % SW != 0:
                    on_grid = key_column < tl.where(row < height, width, 0)
                keys = qkv + row * (W * 3 * C) + C + key_column * (3 * C)
                scores = dot_scores(q, load_heads(keys, on_grid, D, HEAD, TAIL), TAIL, by_column)
                if SH % KEY_ROWS == 0:
                    by_row = tl.load(row_terms + row * BM)
                else:
                    by_row = tl.where(row < SH, tl.load(row_terms + tl.minimum(row, SH - 1) * BM), _HIDDEN)
                tiles += ((scores, by_row, load_heads(keys + C, on_grid, D, HEAD, TAIL)),)
            state = absorb(state, tiles, scale, TAIL)
    finish(state, out + (corner + token) * C + head * D, is_query, value_bias + head * D, D, TAIL)


def grid_attention(
    qkv: Tensor, positions: Positions, scale: float, value_bias: Tensor, *, rounded: bool = False
) -> Tensor:
    if scale <= 0:  # the kernel divides by it, so the keys take its sign
        qkv = qkv * qkv.new_tensor([1, -1 if scale else 0, 1])[:, None, None]
        scale = -scale or 1.0
    batch, height, width, _, heads, size = qkv.shape
    sh, sw = positions.window
    kind = "grid_32" if qkv.dtype == torch.float32 else "grid_window" if sw <= 16 else "grid_global"
    tile = tile_for(kind, qkv.device)
    key_columns = min(tile.n, max(16, triton.next_power_of_2(sw)))
    programs = triton.cdiv(height, sh) * triton.cdiv(width, sw) * triton.cdiv(sh * sw, tile.m)
    terms = qkv.new_empty((batch, heads, programs, sh + sw, tile.m), dtype=torch.float32)
    out = qkv.new_empty((batch, height, width, heads * size))
    head, tail = split_head(size)
    launch(
        grid_attention_kernel,
        (programs, heads, batch),
        tile,
        qkv.contiguous(),
        *(table.to(qkv.dtype).contiguous() for table in (positions.height, positions.width)),
        *(value_bias, terms, out, scale),
        H=height,
        W=width,
        HEADS=heads,
        SH=sh,
        SW=sw,
        D=size,
        HEAD=head,
        TAIL=tail,
        BM=tile.m,
        KEY_ROWS=tile.k,
        KEY_COLUMNS=key_columns,
    )
    return out
