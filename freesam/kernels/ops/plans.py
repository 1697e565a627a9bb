"""Repeating an operator's launches from a record of them.

The dispatcher, the checks, the choice of tiles and Triton's own look-up cost the host ten times as much as
the launch, and all follow from the operands' layouts.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode, has_torch_function
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from freesam.kernels import dispatch
from freesam.kernels.checks import is_tracing
from freesam.kernels.precompile import CompileError, Launch, noting

_LAYOUTS = 256  # the most that an operator remembers
_ALIGNMENT = 256  # of each scratch tensor, in bytes
_VIEWS = {"contiguous", "transpose", "unflatten"}
_QUESTIONS = {"__get__", "__len__", "dim", "is_contiguous", "numel", "stride"}


class _Step(NamedTuple):
    launcher: Callable[..., None]
    arguments: list[Any]
    slots: list[tuple[int, int, int]]  # an argument's position, which address it gets, and an offset from it


class Plan(NamedTuple):
    """Its addresses are those of the operands, the results and the scratch memory, in this order."""

    results: list[tuple[Sequence[int], Sequence[int], torch.dtype]]  # shape, strides and dtype
    scratch: int  # bytes
    steps: list[_Step]

    def run(self, operands: Sequence[Tensor]) -> list[Tensor]:
        first = operands[0]
        made = [first.new_empty_strided(shape, strides, dtype=kind) for shape, strides, kind in self.results]
        scratch = [first.new_empty(self.scratch, dtype=torch.uint8)] if self.scratch else []
        addresses = [x.data_ptr() for x in (*operands, *made, *scratch)]
        for launcher, recorded, slots in self.steps:
            arguments = recorded.copy()
            for position, index, offset in slots:
                arguments[position] = addresses[index] + offset
            launcher(*arguments)
        return made


class _Origins(TorchFunctionMode):
    """Follows where each tensor's memory comes from, and notices any work that torch itself does."""

    def __init__(self, operands: Sequence[Tensor]) -> None:
        super().__init__()
        self.of = {x: x for x in operands}  # tensors hash by identity
        self.only_launches = True

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), func.__name__
        if name == "new_empty":
            self.of[result] = result
        elif name in _VIEWS and args[0] in self.of and result.data_ptr() == args[0].data_ptr():
            self.of[result] = self.of[args[0]]
        elif name not in _QUESTIONS or isinstance(result, Tensor):
            self.only_launches = False
        return result


def record(function: Callable[..., Sequence[Tensor]], operands: Sequence[Tensor]) -> Plan | None:
    """None unless all that the function does is to allocate tensors and launch Triton kernels. Those must
    take each tensor as an argument of its own."""
    operands = [x.detach() for x in operands]  # one tensor may have been given twice
    launches: list[Launch] = []
    with noting(launches.append), _Origins(operands) as origins:
        results = function(*operands)
    if not origins.only_launches or not launches:
        return None
    places = {origins.of[x]: (index, 0) for index, x in enumerate((*operands, *results))}
    count, scratch = len(places), 0
    for origin in origins.of.values():
        if origin not in places:
            places[origin] = count, scratch
            scratch += origin.nbytes + -origin.nbytes % _ALIGNMENT
    steps = []
    for launch in launches:
        arguments, slots = launch.in_order(), []
        for position, x in enumerate(arguments):
            if isinstance(x, Tensor) and x in origins.of:  # any other is a constant
                slots.append((position, *places[origins.of[x]]))
                arguments[position] = None
        try:
            steps.append(_Step(launch.build()[(*launch.grid, 1, 1)[:3]], arguments, slots))
        except CompileError:
            return None
    return Plan([(x.shape, x.stride(), x.dtype) for x in results], scratch, steps)


def _is_observed(operands: Sequence[Tensor]) -> bool:
    """Whether a compiler, a tracer, a transform or a subclass must see the operator."""
    return (
        torch.compiler.is_compiling()
        or any(type(x) is not Tensor for x in operands)
        or has_torch_function(operands)
        or is_in_torch_dispatch_mode()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or is_tracing()
    )


class Planned:
    """An operator that gets a `Plan` for each layout of CUDA operands that it is given twice.

    real: the operator's implementation. It takes the operands, which need no gradient, and then the options.
    """

    def __init__(self, operator: Callable[..., Any], real: Callable[..., Any]) -> None:
        self._operator, self._real = operator, real
        self._plans: dict[Hashable, Plan | None] = {}
        self._seen: set[Hashable] = set()

    def __call__(self, operands: Sequence[Tensor], *options: Hashable) -> Sequence[Tensor]:
        first = operands[0]
        if _is_observed(operands) or not first.is_cuda or first.get_device() != torch.cuda.current_device():
            return _as_tuple(self._operator(*operands, *options))
        layouts = [(x.shape, x.stride(), x.dtype, x.device, x.data_ptr() % 16, x.is_neg()) for x in operands]
        key = (*layouts, options, dispatch.backend(first.device))
        if plan := self._plans.get(key):
            return plan.run(operands)
        results = _as_tuple(self._operator(*operands, *options))
        if len(self._seen) > _LAYOUTS:
            self._plans, self._seen = {}, set()
        if key in self._seen and key not in self._plans:
            self._plans[key] = record(lambda *given: _as_tuple(self._real(*given, *options)), operands)
        self._seen.add(key)
        return results


def _as_tuple(result: Tensor | tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return result if isinstance(result, tuple) else (result,)
