"""Chooses the matmul's tile and launches it."""

from typing import NamedTuple

import torch
import triton
from torch import Tensor
from triton.experimental.gluon import language as gl

from freesam.kernels.backend import Shape
from freesam.kernels.cuda import launch as device
from freesam.kernels.cuda import matmul as portable
from freesam.kernels.cuda.hopper import rotation
from freesam.kernels.cuda.hopper.common import aligned, boxes, launch
from freesam.kernels.cuda.hopper.pipeline import hopper_linear_kernel
from freesam.kernels.cuda.hopper.query_key import angle_arguments
from freesam.kernels.cuda.hopper.shapes import is_supported
from freesam.kernels.cuda.query_key import norm_arguments
from freesam.kernels.operands import (
    GELU,
    Activation,
    Quantized,
    QueryKey,
    Smoothing,
    Weight,
    padded_width,
    width_after,
)

_ROWS = 128
_HEAD = 128  # Triton has no int8 matmul of 256 columns
_FEW_ROWS = 1024  # SAM's encoders have at least this many in every layer

GROUPS = (256, 192)
"""How many channels of the MLP's hidden activations may share a scale: the columns of one tile. The tile of a
gated MLP gives half of the widest."""


class Plan(NamedTuple):
    """Everything about a launch that the kernel is compiled for."""

    N: int  # columns of the result
    pitch: int  # the same with an int8 result's padding
    K: int  # up to whole runs: the copy engine gives zeros past a matrix's end
    bits: int
    activation: str  # empty for none
    gated: bool
    halves: bool  # of rotary positions
    requantizes: bool
    groups: int  # the eight warps work as one group or as two
    stationary: bool  # whether the weights stay in the ring
    head: int
    tail: int
    height: int  # rows of one group
    slabs: int  # groups that share a tile
    parts: int
    rows: int
    columns: int
    width: int  # of the tile's result: `columns`, or half of them if gated
    span: int  # `columns`, up to a power of two
    across: int  # tiles in a row of tiles
    depth: int  # of a step
    steps: int
    run: int  # the depth that shares the left side's scales: a multiple of half a step, or all of K
    stages: int
    step_bytes: int  # of one row


def _choose_parts(m: int, n: int, grouped: bool, multiple: int, processors: int) -> tuple[int, int]:
    """The head and tail, each a `multiple`, that load the least data over all waves. The choice does not
    change the result."""
    if n == 2 * _HEAD:  # SAM 2's memory: one more object must not mean one more kernel to compile
        return _HEAD, 0

    def tiles(columns: int) -> int:
        return triton.cdiv(m, _ROWS) * triton.cdiv(n, columns)

    def cost(tail: int) -> float:
        waves = triton.cdiv(tiles(_HEAD + tail), processors)
        # The widest tile leaves room for three buffers only, too few to hide L2's latency.
        return waves * (_ROWS + _HEAD + tail) * (1.1 if tail == 128 else 1)

    for head in (32, 64):  # one small image would leave most SMs idle
        if m < _FEW_ROWS and head % multiple == 0 and tiles(head) <= processors:
            return head, 0
    # Per-group scales need a second set of accumulators, for which the widest tile has no registers.
    tails = (0, 32, 64) if grouped else (0, 32, 64, 128)
    return _HEAD, min((tail for tail in tails if tail % multiple == 0), key=cost)


def group_for(n: int) -> int:
    """The tile width that wastes least in the last wave. It is chosen for 4096 rows on 132 SMs whatever the
    call, because it changes the result. If none divides n, the last group is shorter."""
    fitting = [group for group in GROUPS if n % group == 0] or GROUPS[:1]
    return min(fitting, key=lambda group: group * triton.cdiv(4096 // _ROWS * n // group, 132))


def _is_stationary(a: Tensor) -> bool:
    """Whether to keep 128 columns of weights on the chip. Deeper ones leave the rows too few stages, and
    shallower ones gain nothing. The rows are read once for each 128 columns, and so must stay in L2.

    The ring and the two groups' results then fill all but 1 KiB of shared memory.
    """
    return a.dtype == torch.int8 and a.shape[1] == 1024 and 2048 <= len(a) <= 8192


def _step_bytes(dtype: torch.dtype, k: int) -> int:
    """Long steps are faster, unless the last would run past a row's end."""
    return 64 if dtype == torch.int8 and k % 128 else 128


def _run(
    x: Tensor | Quantized,
    weight: Weight,
    vectors: tuple[Tensor, ...],
    out: Tensor | Quantized,
    activation: Activation | None,
    residual: Tensor | None = None,
    query_key: QueryKey | None = None,
) -> None:
    a, a_scales, group = x if isinstance(x, Quantized) else (x, None, x.shape[1])
    (m, k), n, gpu = a.shape, width_after(activation, len(weight.values)), device.gpu_of(a.device)
    if group < k:
        k += -k % group
    name, gated = activation or ("", False)
    multiple, head_norm, angles = query_key or (32, None, None)
    if isinstance(out, Quantized):
        # With two groups this epilogue would be duplicated, and overflow the instruction cache.
        groups, plain, (head, tail) = 1, None, (_HEAD, out.group - _HEAD)
        requantized: tuple[Tensor, ...] = (out.values, out.scales, rotation.matrix(a.device, False))
    else:
        groups, plain, requantized = 2, out, ()
        head, tail = _choose_parts(m, n, group < k, multiple, gpu.processors)
    if gated:
        head = tail = _HEAD
    rows, slabs, step_bytes = _ROWS, groups, _step_bytes(a.dtype, k)
    if stationary := plain is not None and group == k and not gated and _is_stationary(a):
        rows, slabs, step_bytes, head, tail = _ROWS // 2, 1, 256, _HEAD, 0
    columns, depth = head + tail, step_bytes // a.element_size()
    width, steps = width_after(activation, columns), triton.cdiv(k, depth)
    # Beside the ring there are the output tile, or the rotation, and the vectors over the columns.
    spare = gpu.shared_memory - (24 * 1024 if plain is None else 2 * rows * width + 7 * 1024)
    plan = Plan(
        N=n,
        pitch=padded_width(n),
        K=k,
        bits=8 * a.element_size(),
        activation=name,
        gated=gated,
        halves=angles is not None and angles.halves,
        requantizes=plain is None,
        groups=groups,
        stationary=stationary,
        head=head,
        tail=tail,
        height=rows // slabs,
        slabs=slabs,
        parts=2 if tail else 1,
        rows=rows,
        columns=columns,
        width=width,
        span=triton.next_power_of_2(columns),
        across=triton.cdiv(n, width),
        depth=depth,
        steps=steps,
        run=group,
        stages=steps if stationary else spare // ((rows + columns) * step_bytes),
        step_bytes=step_bytes,
    )
    launch(
        hopper_linear_kernel,
        (min(gpu.processors, triton.cdiv(m, rows) * plan.across),),
        a.device,
        boxes(a, plan.height, depth),
        *(boxes(weight.values, part, depth) for part in (head, tail)),
        *(boxes(matrix, plan.height, part) for matrix in (plain, residual) for part in (head, width - head)),
        *(a_scales, vectors, requantized, norm_arguments(head_norm), angle_arguments(angles), m),
        plan=Plan(*map(gl.constexpr, plan)),
        num_warps=8 // groups,
    )


def _suits(kernel: str, x: Tensor | Quantized, weight: Weight, outputs: int, head: int = 0) -> bool:
    a, _, group = x if isinstance(x, Quantized) else (x, None, x.shape[1])
    takes_groups = kernel == "linear" and outputs == len(weight.values) and group in (*GROUPS, _HEAD)
    return (
        a.numel() > 0
        and is_supported(kernel, Shape(a.dtype, a.shape[1], outputs, head=head))
        and (group >= a.shape[1] or takes_groups)
        and aligned(a, weight.values)
    )


def linear(
    x: Tensor | Quantized,
    weight: Weight,
    bias: Tensor | None,
    *,
    dtype: torch.dtype,
    activation: Activation | None = None,
    residual: Tensor | None = None,
    query_key: QueryKey | None = None,
) -> Tensor:
    n, head = width_after(activation, len(weight.values)), 0 if query_key is None else query_key.size
    plain_residual = residual is None or (
        residual.dtype == dtype and aligned(residual) and n == len(weight.values)
    )
    if bias is None or dtype.itemsize != 2 or not plain_residual or not _suits("linear", x, weight, n, head):
        return portable.linear(
            x, weight, bias, dtype=dtype, activation=activation, residual=residual, query_key=query_key
        )
    out = weight.values.new_empty((len(x.values if isinstance(x, Quantized) else x), n), dtype=dtype)
    _run(
        x,
        weight,
        (bias,) if weight.scales is None else (bias, weight.scales),
        out,
        activation,
        residual,
        query_key,
    )
    return out


def linear_quantize(
    x: Quantized, weight: Weight, bias: Tensor, smoothing: Smoothing, *, activation: Activation = GELU
) -> Quantized:
    n = width_after(activation, len(weight.values))
    if not _suits("linear_quantize", x, weight, n):
        return portable.linear_quantize(x, weight, bias, smoothing, activation=activation)
    assert weight.scales is not None
    group = _HEAD if activation.gated else group_for(n)
    out = Quantized.empty(len(x.values), padded_width(n), group, x.values.device)
    _run(x, weight, (bias, weight.scales, *smoothing), out, activation)
    return out
