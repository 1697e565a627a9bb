"""Sends SAM's two kinds of attention to their kernels."""

from torch import Tensor

from freesam.kernels.cuda import windows as portable
from freesam.kernels.cuda.hopper import heads, whole_grid, windows
from freesam.kernels.cuda.hopper.common import aligned
from freesam.kernels.operands import Positions


def grid_attention(
    qkv: Tensor, positions: Positions, scale: float, value_bias: Tensor, *, rounded: bool = False
) -> Tensor:
    qkv = qkv.contiguous()
    half = qkv.element_size() == 2 and positions.height.dtype == qkv.dtype
    if half and qkv.shape[5] in heads.SIZES and qkv.numel() and scale > 0 and aligned(qkv):
        if positions.window == windows.WINDOW:
            return windows.window_attention(qkv, positions, scale, value_bias)
        if positions.window == qkv.shape[1:3] == whole_grid.GRID:
            return whole_grid.global_attention(qkv, positions, scale, value_bias)
    return portable.grid_attention(qkv, positions, scale, value_bias)
