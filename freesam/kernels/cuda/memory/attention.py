"""Flash attention of one wide head, on int8 or floating-point q and k, with each object's own key count.

A tile is m queries and n keys, and k programs share out the keys: 4096 queries alone would not fill a GPU.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from freesam.kernels import memory_operands
from freesam.kernels.cuda import splits
from freesam.kernels.cuda.launch import follow_previous_kernel, launch_early, tile_for
from freesam.kernels.cuda.softmax import absorb, load_heads, start
from freesam.kernels.memory_operands import Bank, Tokens

_GROUP = tl.constexpr(memory_operands.GROUP)


@triton.jit
def _step(
    state: tl.tuple,
    q: tl.tensor,
    source: tl.tuple,
    first: tl.tensor,
    length: tl.tensor,
    scale: tl.tensor,
    E: tl.constexpr,
    BN: tl.constexpr,
) -> tl.tuple:
    """Process BN keys, starting at `first`. With a `length`, only those before it."""
    k, v = source
    D: tl.constexpr = q.shape[1]
    key = first + tl.arange(0, BN)
    inside = None
    if length is not None:
        inside = key < length
    keys = tl.trans(load_heads(k + key * D, inside, D, D, 0)[0])
    if q.dtype == tl.int8:
        scores = tl.dot(q, keys, out_dtype=tl.int32).to(tl.float32)
    else:
        scores = tl.dot(q, keys, input_precision="tf32x3")
    if length is not None:
        scores = tl.where(key[None, :] < length, scores, float("-inf"))
    return absorb(
        state,
        ((scores, tl.zeros(state[0].shape, tl.float32), load_heads(v + key * E, inside, E, E, 0)),),
        scale,
        0,
    )


@triton.jit(do_not_specialize=["q_step"], do_not_specialize_on_alignment=["q_scales", "k_scales"])
def memory_attention_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    q_scales: tl.tensor,
    k_scales: tl.tensor,
    ends: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    q_step: int,
    T: int,
    N: tl.constexpr,
    D: tl.constexpr,
    E: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """q_step: 1, or 0 if all objects share the queries."""
    follow_previous_kernel(EARLY)
    item, query = tl.program_id(2).to(tl.int64), tl.program_id(0) * BM + tl.arange(0, BM)
    queries = load_heads(q + (item * q_step * N + tl.minimum(query, N - 1)) * D, None, D, D, 0)[0]
    length = T if ends is None else tl.load(ends + 2 * item + 1)
    first, end = splits.share_of(length, BN)
    source, state = (k + item * T * D, v + item * T * E), start(BM, E, 0)
    scale, key_scale = D**-0.5, 1.0
    if q_scales is not None:
        scale *= tl.load(q_scales + item * q_step * tl.cdiv(N, _GROUP) + tl.program_id(0) * BM // _GROUP)
        k_scales += item * tl.cdiv(T, _GROUP)
        key_scale = tl.load(k_scales + first // _GROUP)
    for at in range(first, end, BN):
        both = scale * key_scale
        if q_scales is not None:  # Triton prefetches only a matmul's operands
            key_scale = tl.load(k_scales + tl.minimum(at + BN, length - 1) // _GROUP)
        state = _step(state, queries, source, tl.multiple_of(tl.cast(at, tl.int32), BN), None, both, E, BN)
    if end < length and tl.program_id(1) == tl.num_programs(1) - 1:
        # A scale of zero would meet the masked scores' -inf.
        state = _step(state, queries, source, end, length, tl.maximum(scale * key_scale, 1e-30), E, BN)
    peak, total, mixed, _ = state
    total = tl.maximum(total, 1e-30)  # a split may have no keys
    row = (tl.program_id(1) * tl.num_programs(2) + item) * N + query
    tl.store(lse + row, peak + tl.log(total), query < N)
    tl.store(
        out + row[:, None] * E + tl.arange(0, E)[None, :], mixed * (1 / total)[:, None], query[:, None] < N
    )


def memory_attention(
    q: Tokens, k: Tokens, v: Tensor, bank: Bank | None = None, residual: Tensor | None = None
) -> Tensor:
    (shared, count, width), (batch, keys, values) = q.values.shape, v.shape
    kind = "self" if values == width else "cross"
    tile = tile_for(f"memory_{kind}_{8 * q.values.element_size()}", v.device)
    parts = v.new_empty((tile.k, batch, count, values))
    lse = v.new_empty(parts.shape[:3], dtype=torch.float32)
    launch_early(
        memory_attention_kernel,
        (triton.cdiv(count, tile.m), tile.k, batch),
        tile,
        *(q.values, k.values, v.contiguous(), q.scales, k.scales, None if bank is None else bank.ends),
        *(parts, lse, int(shared > 1), keys),
        N=count,
        D=width,
        E=values,
        BM=tile.m,
        BN=tile.n,
    )
    return splits.merge(parts, lse, residual)[0]
