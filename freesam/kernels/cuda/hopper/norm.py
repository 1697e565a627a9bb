"""The norm, smoothing, rotation and rounding of 16 tokens per warp group, all in registers."""

import torch
import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from freesam.kernels.backend import Shape
from freesam.kernels.cuda import norm as portable
from freesam.kernels.cuda.hopper import rotation
from freesam.kernels.cuda.hopper.common import (
    PLAIN,
    acc_layout,
    aligned,
    columns_of,
    follow_previous_kernel,
    launch,
    rows_of,
)
from freesam.kernels.cuda.hopper.rotation import (
    load_matrix,
    magnitudes,
    rotate,
    steps_per_unit,
    stored,
    to_stored,
)
from freesam.kernels.cuda.hopper.shapes import is_supported
from freesam.kernels.operands import Norm, Quantized, Smoothing

# A piece is 16 tokens x 256 channels, which the tensor cores see as 64 x 64. A warp has four whole tokens,
# so no reduction crosses warps.
_LOADED = gl.constexpr(
    gl.DistributedLinearLayout(
        reg_bases=[[0, 1], [0, 2], [0, 4], [0, 32], [2, 0]],
        lane_bases=[[0, 8], [0, 16], [0, 64], [0, 128], [1, 0]],
        warp_bases=[[4, 0], [8, 0]],
        block_bases=[],
        shape=[16, 256],
    )
)


@gluon.jit
def _load(row: gl.tensor, channel: gl.tensor, PIECE: gl.constexpr, K: gl.constexpr) -> gl.tensor:
    """A piece's channels, with zeros from K on."""
    return gl.load(row + channel) if 256 * (PIECE + 1) <= K else gl.load(row + channel, channel < K, 0.0)


@gluon.jit
def _merged_affine(norm: gl.tuple, smoothing: gl.tuple, K: gl.constexpr) -> gl.tuple:
    """The norm's and the smoothing's affine maps, merged into one slope and shift per piece."""
    merged = ()
    for piece in gl.static_range((K + 255) // 256):
        channel = piece * 256 + gl.arange(0, 256, gl.BlockedLayout([2], [32], [4], [0]))
        slope, shift = _load(smoothing[0], channel, piece, K), _load(smoothing[1], channel, piece, K)
        if norm[1] is not None:
            shift += slope * _load(norm[1], channel, piece, K)
        if norm[0] is not None:
            slope *= _load(norm[0], channel, piece, K)
        merged += (slope.to(gl.float16), shift.to(gl.float16))
    return merged


@gluon.jit
def _normalised(pieces: gl.tuple, eps: float, CENTRED: gl.constexpr, K: gl.constexpr) -> gl.tuple:
    total = 0.0
    squares = 0.0
    for piece in gl.static_range(len(pieces)):
        wide = pieces[piece].to(gl.float32)
        total = wide if piece == 0 else total + wide
        squares = wide * wide if piece == 0 else squares + wide * wide
    mean = gl.sum(total, 1) * (1 / K)
    if not CENTRED:
        mean = gl.zeros_like(mean)
    inverse = gl.rsqrt(gl.maximum(gl.sum(squares, 1) * (1 / K) - mean * mean, 0.0) + eps)
    shift = -mean * inverse
    result = ()
    for piece in gl.static_range(len(pieces)):
        result += ((pieces[piece].to(gl.float32) * inverse[:, None] + shift[:, None]).to(gl.float16),)
    return result


@gluon.jit
def hopper_quantize_kernel(
    x: gl.tensor,
    out: gl.tensor,
    scales: gl.tensor,
    norm_weight: gl.tensor,
    norm_bias: gl.tensor,
    gain: gl.tensor,
    offset: gl.tensor,
    matrix: gl.tensor,
    M: int,
    eps: float,
    K: gl.constexpr,
) -> None:
    PIECES: gl.constexpr = (K + 255) // 256
    first = gl.program_id(0) * 16
    x += first.to(gl.int64) * K
    out += first.to(gl.int64) * K
    follow_previous_kernel()
    token = gl.minimum(rows_of(16, _LOADED), M - 1 - first)
    pieces = ()
    for piece in gl.static_range(PIECES):
        pieces += (_load(x + token * K, piece * 256 + columns_of(256, _LOADED), piece, K),)
    merged = _merged_affine((norm_weight, norm_bias), (gain, offset), K)
    # Issue every load before the first store to shared memory waits for one.
    shared = load_matrix(matrix)
    affine = ()
    for i in gl.static_range(2 * PIECES):
        affine += (gl.allocate_shared_memory(gl.float16, [256], PLAIN, merged[i]),)
    if norm_weight is not None:
        pieces = _normalised(pieces, eps, norm_bias is not None, K)

    rotated = ()
    for piece in gl.static_range(PIECES):
        slope = affine[2 * piece].load(gl.SliceLayout(0, _LOADED))[None, :]
        y = pieces[piece] * slope + affine[2 * piece + 1].load(gl.SliceLayout(0, _LOADED))[None, :]
        y = gl.reshape(gl.permute(gl.reshape(y, (64, 2, 4, 4, 2)), (0, 1, 3, 2, 4)), (64, 64))
        rotated += (rotate(y, shared),)
    factor = steps_per_unit(gl.max(gl.reshape(magnitudes(rotated), (16, 32)), 1))
    index = first + gl.arange(0, 16, factor.type.layout)
    gl.store(scales + index, 1 / factor.to(gl.float32), index < M)
    factor = gl.broadcast(
        factor[:, None], gl.reshape(gl.zeros((64, 8), gl.float16, acc_layout(8)), (16, 32))
    )[0]
    factor = gl.convert_layout(
        gl.max(gl.reshape(factor, (64, 8)), 1), gl.SliceLayout(1, acc_layout(64)), True
    )
    row = rows_of(64, stored(4))
    out += row // 4 * K + row % 4 * 64 + columns_of(64, stored(4))
    for piece in gl.static_range(PIECES):
        inside = first + row // 4 < M
        if 256 * (piece + 1) > K:
            inside &= piece * 256 + row % 4 * 64 < K
        gl.store(out + piece * 256, to_stored(rotated[piece], factor.to(gl.float16)[:, None]), inside)


def quantize(x: Tensor, smoothing: Smoothing, norm: Norm | None = None) -> Quantized:
    (rows, width), x = x.shape, x.contiguous()
    if not (
        x.dtype == torch.float16 and rows and is_supported("quantize", Shape(x.dtype, width)) and aligned(x)
    ):
        return portable.quantize(x, smoothing, norm)
    out = Quantized.empty(rows, width, width, x.device)
    weight, bias, eps = norm or (None, None, 0.0)
    launch(
        hopper_quantize_kernel,
        (triton.cdiv(rows, 16),),
        x.device,
        *(x, out.values, out.scales, weight, bias, *smoothing, rotation.matrix(x.device, True), rows, eps),
        K=width,
    )
    return out
