"""The `state_dict()` of an int8 model. Unlike a converted file, it does not record its architecture.

A family reads the architecture from a float checkpoint, so it is given one with zeros for the int8 matrices.
"""

import torch
from torch import nn

from freesam.checkpoints.converted_io import assign, require_finite, require_match, tensors_of
from freesam.checkpoints.prefixes import plain_name
from freesam.checkpoints.tensors import Tensors
from freesam.errors import FreesamError
from freesam.layers.linear import Int8Linear

_PARTS = ("weight", "scales", "gain", "offset", "shift")  # of an Int8Linear, besides its float bias


class QuantizedError(FreesamError):
    """Float weights were wanted, and the checkpoint holds int8 ones."""


def int8_layers(tensors: Tensors) -> list[str]:
    """The names of freesam's int8 layers among the tensors."""
    layers = (name.removesuffix(".scales") for name in tensors if name.endswith(".scales"))
    return [layer for layer in layers if all(f"{layer}.{part}" in tensors for part in _PARTS)]


def with_zero_matrices(tensors: Tensors) -> Tensors:
    """A float checkpoint of the same architecture. The zeros take no memory."""
    result = dict(tensors)
    for layer in int8_layers(tensors):
        _, scales, gain, *_ = [result.pop(f"{layer}.{part}") for part in _PARTS]
        result[f"{layer}.weight"] = torch.zeros(()).expand(scales.numel(), gain.numel())
    return result


def fill(blank: nn.Module, floats: nn.Module, tensors: Tensors, device: torch.device) -> None:
    """Give a blank int8 model the checkpoint's int8 layers, and all else from the float model."""
    state = tensors_of(floats)
    names = [name for name, module in blank.named_modules() if isinstance(module, Int8Linear)]
    for layer in int8_layers(tensors):
        name = next((name for name in names if f".{plain_name(layer)}".endswith(f".{name}")), None)
        if name is None:
            raise FreesamError(f"{layer} is int8, and is not a layer that freesam.load quantizes")
        for part in _PARTS:
            tensor = tensors[f"{layer}.{part}"].detach()
            dtype = tensor.dtype if part == "weight" else torch.float32
            state[f"{name}.{part}"] = tensor.to(dtype, copy=True).contiguous()  # no longer mapped
    require_match(state, tensors_of(blank))
    require_finite(state)
    assign(blank, state, device)
