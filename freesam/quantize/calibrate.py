"""One float pass through a module, after which its linear layers are int8."""

from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from freesam.errors import FreesamError
from freesam.kernels import dispatch, reference
from freesam.kernels.backend import REFERENCE
from freesam.layers.linear import FloatLinear, cast_linears, swap_linears
from freesam.quantize.recipe import to_int8
from freesam.quantize.statistics import Statistics


def run_once(block: nn.Module, x: Tensor, **arguments: Any) -> Tensor:
    """A float block's output. On a GPU the reference kernels finish before fast ones would compile."""
    with dispatch.using(dispatch.backend(x.device) if x.is_cpu else REFERENCE):
        return block(x, **arguments)


def quantize_block(
    block: nn.Module,
    x: Tensor,
    *,
    compensate: bool = False,
    floats: Container[nn.Module] = (),
    **arguments: Any,
) -> Tensor:
    """Swap the block's FloatLinear layers for int8 ones calibrated on x. Returns the float block's output.

    `compensate` asks for error-compensated rounding, which is slow and needs real images.
    `floats` are layers that become fp16 instead. `arguments` are the block's, beside x.
    """
    layers = [layer for layer in block.modules() if isinstance(layer, FloatLinear) and layer not in floats]
    seen: dict[nn.Module, Statistics] = {layer: Statistics(compensate) for layer in layers}

    def observe(layer: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Any]) -> None:
        rows = args[0].flatten(0, -2).float()
        if kwargs.get("norm") is not None:
            rows = reference.layer_norm(rows, kwargs["norm"])
        seen[layer].add(rows)

    hooks = [layer.register_forward_pre_hook(observe, with_kwargs=True) for layer in layers]
    try:
        y = torch.cat([run_once(block, one, **arguments) for one in x.split(1)])
    finally:
        for hook in hooks:
            hook.remove()
    if not y.isfinite().all():
        raise FreesamError(
            "the float model gives NaN or infinity on the calibration image: its weights are damaged"
        )
    swap_linears(block, lambda layer: to_int8(layer, seen[layer]) if layer in seen else layer)
    cast_linears(block, "fp16")
    return y


def convert_blocks(
    blocks: Iterable[nn.Module],
    first_input: Callable[[], Tensor],
    precision: str,
    device: torch.device,
    compensate: bool = False,
    floats: Container[nn.Module] = (),
) -> Iterator[nn.Module]:
    """Each of a sequence of fp32 blocks, converted in place and on the CPU. int8 calibrates on `device`,
    which never holds more than one of them."""
    tokens = first_input().to(device) if precision == "int8" else None
    for block in blocks:
        if tokens is None:
            cast_linears(block, precision)
        else:
            tokens = quantize_block(block.to(device), tokens, compensate=compensate, floats=floats)
        # Weights allocated between the calibration's temporaries would fragment memory permanently.
        yield block.cpu()
    if tokens is not None and device.type == "cuda":
        del tokens
        torch.cuda.empty_cache()
