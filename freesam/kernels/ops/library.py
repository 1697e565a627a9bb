"""Registering an operator. `torch.library.custom_op` would add several layers of Python to every call."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from freesam.errors import FreesamError
from freesam.kernels.checks import refuse_gradient
from freesam.torch_state import without_autocast

_library = torch.library.Library("freesam", "DEF")
# An output's layout may follow an input's, so a compiler must hand over the strides that it traced.
_TAGS = torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag
# Each operator's Python function, which a recording calls in its place.
IMPLEMENTATIONS: dict[Any, Callable[..., Any]] = {}


def define(schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> Callable[..., Any]:
    """An operator without derivatives, which ignores autocast. Its first argument is a tensor."""
    name = _library.define(schema, tags=_TAGS)
    operator = getattr(torch.ops.freesam, name).default
    names = [argument.name for argument in operator._schema.arguments]

    def run(first: Tensor, *rest: Any) -> Any:
        with without_autocast(first.device):
            return real(first, *rest)

    def refuse_derivatives(*arguments: Any) -> Any:
        for label, value in zip(names, arguments, strict=True):
            if isinstance(value, Tensor):
                refuse_gradient(label, value)
                if forward_ad.unpack_dual(value).tangent is not None:
                    raise FreesamError(f"{label} has a tangent, and freesam's kernels have no derivatives")
        with torch._C._AutoDispatchBelowAutograd():
            return operator(*arguments)

    _library.impl(name, run, "CompositeExplicitAutograd")
    _library.impl(name, refuse_derivatives, "Autograd")
    torch.library.register_fake(operator, fake, lib=_library)
    IMPLEMENTATIONS[operator] = real
    return operator
