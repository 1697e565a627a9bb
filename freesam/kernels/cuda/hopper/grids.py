"""Sends SAM's two kinds of attention to their kernels."""

from torch import Tensor

from freesam.kernels.backend import Shape
from freesam.kernels.cuda import windows as portable
from freesam.kernels.cuda.hopper import whole_grid, windows
from freesam.kernels.cuda.hopper.common import aligned
from freesam.kernels.cuda.hopper.shapes import is_supported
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
