"""One float pass through a module, after which its linear layers are int8."""

from typing import Any

import torch
from torch import Tensor, nn

from freesam.errors import FreesamError
from freesam.kernels import dispatch, reference
from freesam.kernels.backend import REFERENCE
from freesam.layers.linear import FloatLinear, swap_linears
from freesam.quantize.recipe import to_int8
from freesam.quantize.statistics import Statistics


def run_once(block: nn.Module, x: Tensor) -> Tensor:
    """A float block's output. On a GPU the reference kernels finish before fast ones would compile."""
    with dispatch.using(dispatch.backend(x.device) if x.is_cpu else REFERENCE):
        return block(x)


def quantize_block(block: nn.Module, x: Tensor, *, compensate: bool = False) -> Tensor:
    """Swap the block's FloatLinear layers for int8 ones calibrated on x. Returns the float block's output.

    `compensate` asks for error-compensated rounding, which is slow and needs real images.
    """
    layers = [layer for layer in block.modules() if isinstance(layer, FloatLinear)]
    seen: dict[nn.Module, Statistics] = {layer: Statistics(compensate) for layer in layers}

    def observe(layer: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Any]) -> None:
        rows = args[0].flatten(0, -2).float()
        if kwargs.get("norm") is not None:
            rows = reference.layer_norm(rows, kwargs["norm"])
        seen[layer].add(rows)

    hooks = [layer.register_forward_pre_hook(observe, with_kwargs=True) for layer in layers]
    try:
        y = torch.cat([run_once(block, one) for one in x.split(1)])
    finally:
        for hook in hooks:
            hook.remove()
    if not y.isfinite().all():
        raise FreesamError(
            "the float model gives NaN or infinity on the calibration image: its weights are damaged"
        )
    swap_linears(block, lambda layer: to_int8(layer, seen[layer]))
    return y
