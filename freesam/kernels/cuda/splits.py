"""Attention with too few queries to fill a GPU: programs share out the keys, and their results are merged."""

import triton
import triton.language as tl
from torch import Tensor

from freesam.kernels.cuda.launch import follow_previous_kernel, launch_early
from freesam.kernels.cuda.tiles import Tile

_TILE = Tile(2048, 0, 0, 4, 1)  # values at a time
_PROGRAMS = 128  # about one per processor of the largest GPUs


def count_for(programs: int, keys: int) -> int:
    """How many ways to split. programs: those of one item, since the batch must not change a result."""
    return max(1, min(8, _PROGRAMS // max(1, programs), keys // 1024))


@triton.jit
def share_of(keys: tl.tensor, BN: tl.constexpr) -> tl.tuple:
    """Where this program's whole tiles of keys begin and end. The grid's axis 1 is that of the splits."""
    tiles, split, splits = keys // BN, tl.program_id(1), tl.num_programs(1)
    return tiles * split // splits * BN, tiles * (split + 1) // splits * BN


@triton.jit(do_not_specialize=["M"])
def merge_splits_kernel(
    parts: tl.tensor,
    parts_lse: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    M: int,
    SPLITS: tl.constexpr,
    D: tl.constexpr,
    SPAN: tl.constexpr,
    BM: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    follow_previous_kernel(EARLY)
    row = tl.minimum(tl.program_id(0).to(tl.int64) * BM + tl.arange(0, BM), M - 1)[:, None]
    channel = tl.arange(0, SPAN)[None, :]
    peak = tl.load(parts_lse + row)
    for split in tl.static_range(1, SPLITS):
        peak = tl.maximum(peak, tl.load(parts_lse + split * M + row))
    total, mixed = tl.zeros((BM, 1), tl.float32), tl.zeros((BM, SPAN), tl.float32)
    for split in tl.static_range(SPLITS):
        weight = tl.exp(tl.load(parts_lse + split * M + row) - peak)
        total += weight
        mixed += weight * tl.load(parts + (split * M + row) * D + channel, channel < D, 0.0)
    mixed *= 1 / total
    if residual is not None:
        mixed += tl.load(residual + row * D + channel, channel < D, 0.0)
    tl.store(out + row * D + channel, mixed, channel < D)
    tl.store(lse + row, peak + tl.log(total))


def merge(parts: Tensor, parts_lse: Tensor, residual: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The output [..., D], plus `residual`, and the log-sum-exp, from those of each split: [S, ..., D]."""
    out, lse, width = (
        parts.new_empty(parts.shape[1:]),
        parts_lse.new_empty(parts_lse.shape[1:]),
        parts.shape[-1],
    )
    span = triton.next_power_of_2(width)
    launch_early(
        merge_splits_kernel,
        (triton.cdiv(lse.numel(), _TILE.m // span),),
        _TILE,
        *(parts, parts_lse, None if residual is None else residual.contiguous(), out, lse, lse.numel()),
        SPLITS=len(parts),
        D=width,
        SPAN=span,
        BM=_TILE.m // span,
    )
    return out, lse
