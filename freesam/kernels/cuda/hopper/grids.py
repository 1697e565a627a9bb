"""Sends each kind of attention over a grid to its kernel."""

from torch import Tensor

from freesam.kernels.backend import Shape
from freesam.kernels.cuda import plain_windows
from freesam.kernels.cuda import windows as portable
from freesam.kernels.cuda.hopper import tiled, whole_grid, windows
from freesam.kernels.cuda.hopper.common import aligned
from freesam.kernels.cuda.hopper.shapes import has_large_windows, is_supported
from freesam.kernels.operands import Positions


def grid_attention(
    qkv: Tensor, positions: Positions, scale: float, value_bias: Tensor, *, rounded: bool = False
) -> Tensor:
    qkv = qkv.contiguous()
    window = positions.window
    shape = Shape(qkv.dtype, qkv.shape[5], window=window, whole_grid=window == qkv.shape[1:3])
    usual = positions.height.dtype == qkv.dtype and qkv.numel() and scale > 0 and aligned(qkv)
    if not (usual and is_supported("grid_attention", shape)):
        return portable.grid_attention(qkv, positions, scale, value_bias)
    attend = windows.window_attention if window == windows.WINDOW else whole_grid.global_attention
    return attend(qkv, positions, scale, value_bias)


def window_attention(
    qkv: Tensor,
    window: tuple[int, int],
    scale: float,
    value_bias: Tensor,
    *,
    pooled: bool = False,
    rounded: bool = False,
) -> Tensor:
    qkv = qkv.contiguous()
    shape = Shape(qkv.dtype, qkv.shape[5], window=window, whole_grid=window == qkv.shape[1:3], pooled=pooled)
    usual = qkv.numel() and scale > 0 and aligned(qkv)
    if has_large_windows(shape) and usual and is_supported("window_attention", shape):
        if shape.whole_grid:
            return whole_grid.global_attention(qkv, None, scale, value_bias)
        return windows.window_attention(qkv, None, scale, value_bias, window[0])
    return plain_windows.window_attention(qkv, window, scale, value_bias, pooled=pooled)


def tiled_attention(qkv: Tensor, window: tuple[int, int], scale: float, *, rounded: bool = False) -> Tensor:
    qkv = qkv.contiguous()
    shape = Shape(qkv.dtype, qkv.shape[5], window=window, whole_grid=window == qkv.shape[1:3])
    if qkv.numel() and scale > 0 and is_supported("tiled_attention", shape) and aligned(qkv):
        return tiled.tiled_attention(qkv, window, scale)
    return plain_windows.tiled_attention(qkv, window, scale)
