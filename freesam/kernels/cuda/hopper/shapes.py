"""The shapes that the Hopper kernels are built for."""

import warnings

import torch

from freesam.errors import FallbackWarning
from freesam.kernels.backend import Shape
from freesam.kernels.cuda import query_key
from freesam.kernels.cuda.hopper import heads, tiled, whole_grid, windows
from freesam.kernels.operands import ROTATION

_WIDEST = 1280  # the widest row that `quantize` takes: more would not fit in a thread's registers


def has_large_windows(shape: Shape) -> bool:
    """Without positions, the portable kernel is the one for all other windows."""
    return not shape.pooled and (shape.whole_grid or shape.window in windows.PLAIN_WINDOWS)


def unsupported_reason(kernel: str, shape: Shape) -> str | None:
    dtype, inputs, outputs, window, is_whole_grid, *_ = shape
    if dtype == torch.float32:
        return "the Hopper kernels have no fp32 version"
    is_global = is_whole_grid and window == whole_grid.GRID
    match kernel:
        case "quantize" if inputs % ROTATION or inputs > _WIDEST:
            needs = f"a width that is a multiple of {ROTATION}, up to {_WIDEST}, not {inputs}"
        case "linear" if shape.head not in (0, query_key.HEAD):
            needs = f"a head size of {query_key.HEAD} for rotary positions and q/k norms, not {shape.head}"
        case "linear" if inputs % 8 or outputs % 8:
            needs = f"widths that are multiples of 8, not {inputs} and {outputs}"
        case "grid_attention" if inputs not in heads.SIZES:
            needs = f"a head size of {' or '.join(map(str, heads.SIZES))}, not {inputs}"
        case "grid_attention" if window != windows.WINDOW and not is_global:
            needs = f"windows of {windows.WINDOW} or a whole grid of {whole_grid.GRID}, not {window}"
        case "mlp" if inputs % 16 or outputs % 64:
            needs = f"a width and an MLP width that are multiples of 16 and 64, not {inputs} and {outputs}"
        case "norm_attention" if outputs % 16:
            needs = f"a width that is a multiple of 16, not {outputs}"
        case "window_attention" | "norm_attention" | "tiled_attention" if inputs not in heads.PLAIN_SIZES:
            needs = f"a head size that is a multiple of 8, from 56 to 96, not {inputs}"
        case "window_attention" if is_whole_grid and window and window[0] * window[1] % whole_grid.STEP:
            needs = f"a grid whose tokens are a multiple of {whole_grid.STEP}, not {window}"
        case "tiled_attention" if window and not is_whole_grid and any(side % tiled.SIDE for side in window):
            needs = f"windows whose sides are multiples of {tiled.SIDE}, not {window}"
        case _:
            return None
    return f"the Hopper kernels need {needs}"


def is_supported(kernel: str, shape: Shape) -> bool:
    """Warns if not, unless the user has chosen fp32."""
    reason = unsupported_reason(kernel, shape)
    if reason is not None and shape.dtype != torch.float32:
        message = f"{reason}, so a slower kernel runs: freesam.explain(model) lists the layers"
        warnings.warn(message, FallbackWarning, stacklevel=1)
    return reason is None
