"""One float pass through a module, after which its linear layers are int8."""

from typing import Any

import torch
from torch import Tensor, nn

from freesam.errors import FreesamError
from freesam.kernels import dispatch, reference
from freesam.layers.linear import FloatLinear
from freesam.quantize.recipe import to_int8
from freesam.quantize.statistics import Statistics


def run_once(block: nn.Module, x: Tensor) -> Tensor:
    """A float block's output. On a GPU the twins are done before kernels for one pass could be compiled."""
    with dispatch.using(dispatch.backend(x.device) if x.is_cpu else reference):
        return block(x)


def quantize_block(block: nn.Module, x: Tensor, *, compensate: bool = False) -> Tensor:
    """Swap the block's FloatLinear layers for int8 ones calibrated on x. Gives the float block's output.

    `compensate` asks for error-compensated rounding, which is slow and wants real images.
    """
    layers = {name: layer for name, layer in block.named_modules() if isinstance(layer, FloatLinear)}
    seen: dict[nn.Module, Statistics] = {layer: Statistics(compensate) for layer in layers.values()}

    def observe(layer: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Any]) -> None:
        rows = args[0].flatten(0, -2).float()
        if kwargs.get("norm") is not None:
            rows = reference.layer_norm(rows, kwargs["norm"])
        seen[layer].add(rows)

    hooks = [layer.register_forward_pre_hook(observe, with_kwargs=True) for layer in layers.values()]
    try:
        y = torch.cat([run_once(block, one) for one in x.split(1)])
    finally:
        for hook in hooks:
            hook.remove()
    if not y.isfinite().all():
        raise FreesamError(
            "the float model gives NaN or infinity on the calibration image: its weights are damaged"
        )
    for name, layer in layers.items():
        block.set_submodule(name, to_int8(layer, seen[layer]))
    return y
