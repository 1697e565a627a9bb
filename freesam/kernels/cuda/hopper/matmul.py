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
from freesam.kernels.cuda.hopper.shapes import GROUPS, is_supported
from freesam.kernels.operands import Quantized, Smoothing, Weight

_ROWS = 128
_HEAD = 128  # Triton has no int8 matmul of 256 columns


class Plan(NamedTuple):
    """Everything about a launch that the kernel is compiled for."""

    N: int
    K: int
    bits: int
    gelu: bool
    requantizes: bool
    groups: int  # the eight warps work as one group or as two
    head: int
    tail: int
    height: int  # rows of one group
    parts: int
    rows: int
    columns: int
    span: int  # `columns`, up to a power of two
    across: int  # tiles in a row of tiles
    depth: int  # of a step
    steps: int
    run: int  # the depth that shares the left side's scales: a multiple of half a step, or all of K
    stages: int
    stage_bytes: int


def _choose_tail(m: int, n: int, grouped: bool, processors: int) -> int:
    """The tile that loads the least data over all waves: these matmuls are bound by L2, not by compute."""
    if n == 2 * _HEAD:  # SAM 2's memory: one more object must not mean one more kernel to compile
        return 0

    def cost(tail: int) -> float:
        waves = triton.cdiv(triton.cdiv(m, _ROWS) * triton.cdiv(n, _HEAD + tail), processors)
        # The widest tile leaves room for three buffers only, too few to hide L2's latency.
        return waves * (_ROWS + _HEAD + tail) * (1.1 if tail == 128 else 1)

    # Per-group scales need a second set of accumulators, for which the widest tile has no registers.
    return min((0, 32, 64) if grouped else (0, 32, 64, 128), key=cost)


def group_for(n: int) -> int:
    """The tile width that wastes least in the last wave. It is chosen for 4096 rows on 132 SMs whatever the
    call, because it changes the result."""
    fitting = [group for group in GROUPS if n % group == 0] or GROUPS
    return min(fitting, key=lambda group: group * triton.cdiv(4096 // _ROWS * n // group, 132))


def _step_bytes(a: Tensor) -> int:
    """Long steps are faster, unless the last would run past a row's end."""
    return 64 if a.dtype == torch.int8 and a.shape[1] % 128 else 128


def _run(
    x: Tensor | Quantized,
    weight: Weight,
    vectors: tuple[Tensor, ...],
    out: Tensor | Quantized,
    gelu: bool,
    residual: Tensor | None = None,
) -> None:
    a, a_scales, group = x if isinstance(x, Quantized) else (x, None, x.shape[1])
    (m, k), n, gpu = a.shape, len(weight.values), device.gpu_of(a.device)
    if isinstance(out, Quantized):
        # With two groups this epilogue would be duplicated, and overflow the instruction cache.
        groups, tail, plain = 1, out.group - _HEAD, None
        requantized: tuple[Tensor, ...] = (out.values, out.scales, rotation.matrix(a.device, False))
    else:
        groups, tail, plain, requantized = 2, _choose_tail(m, n, group < k, gpu.processors), out, ()
    step_bytes = _step_bytes(a)
    rows, columns, depth = _ROWS, _HEAD + tail, step_bytes // a.element_size()
    stage_bytes = (rows + columns) * step_bytes
    # Beside the ring there are the output tile, or the rotation, and the vectors over the columns.
    spare = gpu.shared_memory - (24 * 1024 if plain is None else 2 * rows * columns + 7 * 1024)
    plan = Plan(
        N=n,
        K=k,
        bits=8 * a.element_size(),
        gelu=gelu,
        requantizes=plain is None,
        groups=groups,
        head=_HEAD,
        tail=tail,
        height=rows // groups,
        parts=2 if tail else 1,
        rows=rows,
        columns=columns,
        span=triton.next_power_of_2(columns),
        across=triton.cdiv(n, columns),
        depth=depth,
        steps=triton.cdiv(k, depth),
        run=group,
        stages=spare // stage_bytes,
        stage_bytes=stage_bytes,
    )
    widths = _HEAD, tail
    launch(
        hopper_linear_kernel,
        (min(gpu.processors, triton.cdiv(m, rows) * plan.across),),
        a.device,
        boxes(a, plan.height, depth),
        *(boxes(weight.values, width, depth) for width in widths),
        *(boxes(matrix, plan.height, width) for matrix in (plain, residual) for width in widths),
        *(a_scales, vectors, requantized, m),
        plan=Plan(*map(gl.constexpr, plan)),
        num_warps=8 // groups,
    )


def _suits(kernel: str, x: Tensor | Quantized, weight: Weight) -> bool:
    a, _, group = x if isinstance(x, Quantized) else (x, None, x.shape[1])
    shape = Shape(a.dtype, a.shape[1], len(weight.values), grouped=group < a.shape[1])
    whole_groups = not shape.grouped or (group in GROUPS and a.shape[1] % group == 0 and kernel == "linear")
    return a.numel() > 0 and is_supported(kernel, shape) and whole_groups and aligned(a, weight.values)


def linear(
    x: Tensor | Quantized,
    weight: Weight,
    bias: Tensor | None,
    *,
    dtype: torch.dtype,
    gelu: bool = False,
    residual: Tensor | None = None,
) -> Tensor:
    n = len(weight.values)
    plain_residual = residual is None or (residual.dtype == dtype and aligned(residual))
    if bias is None or dtype.itemsize != 2 or not plain_residual or not _suits("linear", x, weight):
        return portable.linear(x, weight, bias, dtype=dtype, gelu=gelu, residual=residual)
    out = weight.values.new_empty((len(x.values if isinstance(x, Quantized) else x), n), dtype=dtype)
    _run(x, weight, (bias,) if weight.scales is None else (bias, weight.scales), out, gelu, residual)
    return out


def linear_quantize(x: Quantized, weight: Weight, bias: Tensor, smoothing: Smoothing) -> Quantized:
    n = len(weight.values)
    if not _suits("linear_quantize", x, weight):
        return portable.linear_quantize(x, weight, bias, smoothing)
    assert weight.scales is not None
    out = Quantized.empty(len(x.values), n, group_for(n), x.values.device)
    _run(x, weight, (bias, weight.scales, *smoothing), out, True)
    return out
