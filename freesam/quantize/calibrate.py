"""One float pass through a module, after which its linear layers are int8."""

from typing import Any

from torch import Tensor, nn

from freesam.errors import FreesamError
from freesam.kernels import dispatch, reference
from freesam.layers.linear import FloatLinear
from freesam.quantize.recipe import Statistics, to_int8


def run_once(block: nn.Module, x: Tensor) -> Tensor:
    """A float block's output. On a GPU the twins are done before kernels for one pass could be compiled."""
    with dispatch.using(dispatch.backend(x.device) if x.is_cpu else reference):
        return block(x)


def quantize_block(block: nn.Module, x: Tensor) -> Tensor:
    """Swap the block's FloatLinear layers for int8 ones calibrated on x. Gives the float block's output."""
    layers = {name: layer for name, layer in block.named_modules() if isinstance(layer, FloatLinear)}
    seen: dict[nn.Module, Statistics] = {}

    def observe(layer: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Any]) -> None:
        rows = args[0].flatten(0, -2).float()
        if kwargs.get("norm") is not None:
            rows = reference.layer_norm(rows, kwargs["norm"])
        mean = rows.mean(0)
        seen[layer] = Statistics(mean, (rows - mean).square_().mean(0).sqrt())

    hooks = [layer.register_forward_pre_hook(observe, with_kwargs=True) for layer in layers.values()]
    try:
        y = run_once(block, x)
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
