"""Chooses the product's tile and launches it."""

from typing import NamedTuple

import torch
import triton
from torch import Tensor
from triton.experimental.gluon import language as gl

from freesam.kernels.cuda import launch as device
from freesam.kernels.cuda import product as portable
from freesam.kernels.cuda.hopper import rotation
from freesam.kernels.cuda.hopper.common import aligned, boxes, launch
from freesam.kernels.cuda.hopper.pipeline import hopper_linear_kernel
from freesam.kernels.operands import Quantized, Smoothing, Weight

GROUP = 256
"""Channels of the MLP's hidden activations that share a scale: the columns of one tile."""


class Shape(NamedTuple):
    groups: int  # the eight warps work as one group or as two
    head: int
    tail: int
    depth_bytes: int = 128
    rows: int = 128
    in_turns: bool = False


REQUANTIZING = Shape(1, 128, 128)


class Plan(NamedTuple):
    """Everything about a launch that the kernel is compiled for."""

    N: int
    K: int
    bits: int
    gelu: bool
    requantizes: bool
    groups: int
    head: int
    tail: int
    in_turns: bool
    height: int  # rows of one group
    parts: int
    rows: int
    columns: int
    span: int  # `columns`, up to a power of two
    across: int  # tiles in a row of tiles
    depth: int  # of a step
    steps: int
    run: int  # steps that share the left side's scales
    stages: int
    stage_bytes: int


def choose(m: int, n: int, grouped: bool, processors: int) -> Shape:
    """The shape whose waves of tiles load least: these products are bound by L2, not by the tensor cores."""
    shapes = [Shape(2, 128, 32), Shape(2, 128, 0)] + (
        [] if grouped else [Shape(2, 128, 128), Shape(2, 128, 64)]
    )

    def cost(shape: Shape) -> int:
        rows, columns = shape.rows, shape.head + shape.tail
        return triton.cdiv(triton.cdiv(m, rows) * triton.cdiv(n, columns), processors) * (rows + columns)

    return min(shapes, key=cost)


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
        shape, plain = REQUANTIZING, None
        requantized: tuple[Tensor, ...] = (out.values, out.scales, rotation.matrix(a.device, False))
    else:
        shape, plain, requantized = choose(m, n, group < k, gpu.processors), out, ()
    rows, columns, depth = shape.rows, shape.head + shape.tail, shape.depth_bytes // a.element_size()
    stage_bytes = (rows + columns) * shape.depth_bytes
    spare = gpu.shared_memory - (24 * 1024 if plain is None else 2 * rows * columns + 7 * 1024)
    plan = Plan(
        N=n,
        K=k,
        bits=8 * a.element_size(),
        gelu=gelu,
        requantizes=plain is None,
        groups=shape.groups,
        head=shape.head,
        tail=shape.tail,
        in_turns=shape.in_turns,
        height=shape.rows // shape.groups,
        parts=2 if shape.tail else 1,
        rows=rows,
        columns=columns,
        span=triton.next_power_of_2(columns),
        across=triton.cdiv(n, columns),
        depth=depth,
        steps=triton.cdiv(k, depth),
        run=triton.cdiv(group, depth),
        stages=spare // stage_bytes,
        stage_bytes=stage_bytes,
    )
    widths = shape.head, shape.tail
    launch(
        hopper_linear_kernel,
        (min(gpu.processors, triton.cdiv(m, rows) * plan.across),),
        a.device,
        boxes(a, plan.height, depth),
        *(boxes(weight.values, width, depth) for width in widths),
        *(boxes(matrix, plan.height, width) for matrix in (plain, residual) for width in widths),
        *(a_scales, vectors, requantized, m),
        plan=Plan(*map(gl.constexpr, plan)),
        num_warps=8 // shape.groups,
    )


def _suits(x: Tensor | Quantized, weight: Weight) -> bool:
    a, _, group = x if isinstance(x, Quantized) else (x, None, x.shape[1])
    whole_groups = group >= a.shape[1] or (group == GROUP and a.shape[1] % GROUP == 0)
    return a.element_size() <= 2 and a.numel() > 0 and whole_groups and aligned(a, weight.values)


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
    if bias is None or dtype.itemsize != 2 or n % 8 or not plain_residual or not _suits(x, weight):
        return portable.linear(x, weight, bias, dtype=dtype, gelu=gelu, residual=residual)
    out = weight.values.new_empty((len(x.values if isinstance(x, Quantized) else x), n), dtype=dtype)
    _run(x, weight, (bias,) if weight.scales is None else (bias, weight.scales), out, gelu, residual)
    return out


def linear_quantize(x: Quantized, weight: Weight, bias: Tensor, smoothing: Smoothing) -> Quantized:
    n = len(weight.values)
    if n % GROUP or x.group < x.values.shape[1] or not _suits(x, weight):
        return portable.linear_quantize(x, weight, bias, smoothing)
    assert weight.scales is not None
    out = Quantized.empty(len(x.values), n, GROUP, x.values.device)
    _run(x, weight, (bias, weight.scales, *smoothing), out, True)
    return out
