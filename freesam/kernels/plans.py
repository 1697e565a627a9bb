"""Replacing a repeated call by a plan of its launches.

The dispatcher, the checks, the choice of tiles and Triton's own look-up cost the host ten times as much as
the launch, and all follow from the operands' layouts.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.overrides import has_torch_function
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from freesam.kernels.checks import is_tracing
from freesam.kernels.precompile import is_noting
from freesam.kernels.recording import Plan, record

_LAYOUTS = 256  # the most that a function remembers


def _is_observed(operands: Sequence[Tensor]) -> bool:
    """Whether a compiler, a tracer, a transform, a subclass or `noting` must see the function."""
    return (
        torch.compiler.is_compiling()
        or set(map(type, operands)) != {Tensor}
        or has_torch_function(operands)
        or is_in_torch_dispatch_mode()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or is_tracing()
        or is_noting()
    )


def _is_on_current_gpu(x: Tensor) -> bool:
    return x.is_cuda and x.get_device() == torch._C._cuda_getDevice()


class Planned:
    """A function that gets a `Plan` for each layout of CUDA operands that it is given twice. It takes the
    operands, and then the options. Only a call that has succeeded gets a plan, so the function may check its
    operands' types, layouts and need of a gradient.

    backend: if the function asks which kernels a device has, what it asks.
    """

    def __init__(
        self, function: Callable[..., Any], backend: Callable[[torch.device], Hashable] = lambda device: None
    ) -> None:
        self._function, self._backend = function, backend
        self._plans: dict[Hashable, Plan | None] = {}
        self._seen: set[Hashable] = set()

    def __call__(self, operands: Sequence[Tensor], *options: Hashable) -> Sequence[Tensor]:
        if _is_observed(operands) or not _is_on_current_gpu(operands[0]):
            return self._call(options, *operands)
        addresses: list[int] = []
        facts: list[Hashable] = []  # all that a plan depends on
        try:
            for x in operands:
                if not (address := x.data_ptr()) or x.is_neg():  # its values are not those in its memory
                    return self._call(options, *operands)
                addresses.append(address)
                facts += x.shape, x.stride(), x.dtype, x.device, address % 16, x.requires_grad
        except RuntimeError:  # a sparse or nested tensor
            return self._call(options, *operands)
        key = *facts, options, self._backend(operands[0].device), torch.is_grad_enabled()
        if (plan := self._plans.get(key)) is None and key in self._seen and key not in self._plans:
            plan = self._plans[key] = record(partial(self._call, options), operands)
        if plan is not None:
            return plan.run(addresses)
        results = self._call(options, *operands)
        if len(self._seen) > _LAYOUTS:
            self._plans, self._seen = {}, set()
        self._seen.add(key)
        return results

    def _call(self, options: Sequence[Hashable], *operands: Tensor) -> Sequence[Tensor]:
        result = self._function(*operands, *options)
        return result if isinstance(result, tuple) else (result,)
