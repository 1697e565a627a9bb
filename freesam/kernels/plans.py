"""Repeating a function's launches from a record of them.

The dispatcher, the checks, the choice of tiles and Triton's own look-up cost the host ten times as much as
the launch, and all follow from the operands' layouts.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode, has_torch_function
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from freesam.kernels.checks import is_tracing
from freesam.kernels.precompile import CompileError, Launch, is_noting, noting

_LAYOUTS = 256  # the most that a function remembers
_LARGE = 32 << 20  # bytes from which a scratch tensor is freed as soon as it can be
_ALIGNMENT = 256  # within the block that the smaller ones share
_VIEWS = {"__get__", "__getitem__", "contiguous", "flatten", "transpose", "unbind", "unflatten", "view"}
_QUESTIONS = {"__get__", "__len__", "data_ptr", "dim", "is_contiguous", "numel", "stride"}

_Layout = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]  # shape, strides and dtype


class _Place(NamedTuple):
    """An address. The buffers are numbered: first the operands, and then those that the function makes."""

    buffer: int
    offset: int


_STREAM = _Place(-1, 0)  # the current stream's handle is given like an address


class _Step(NamedTuple):
    makes: list[tuple[int, _Layout]]
    launcher: Callable[..., None]
    arguments: list[Any]
    places: list[tuple[int, int, int]]  # an argument's position, and its `_Place`
    tuples: list[int]  # the arguments that hold one
    frees: list[int]


class Plan(NamedTuple):
    """It holds no memory between runs, unlike a CUDA graph."""

    steps: list[_Step]
    scratch: int  # bytes of the shared block
    in_scratch: list[_Place]  # each small buffer's offset there
    results: list[tuple[int, tuple[Any, ...]]]  # a buffer, and for a part of it the arguments of `as_strided`
    unmade: list[int]  # a stand-in for the address of each buffer that the function makes
    empty: Callable[..., Tensor]  # takes a `_Layout`
    stream: Callable[[], int]

    def run(self, operands: Sequence[Tensor]) -> list[Tensor]:
        """The operands' GPU must be the current one."""
        addresses, made = [*map(Tensor.data_ptr, operands), *self.unmade, self.stream()], {}
        if self.in_scratch:
            start = (_scratch := self.empty((self.scratch,), (1,), torch.uint8)).data_ptr()
            for buffer, offset in self.in_scratch:
                addresses[buffer] = start + offset
        for makes, launcher, recorded, places, tuples, frees in self.steps:
            for buffer, layout in makes:
                made[buffer] = self.empty(*layout)
                addresses[buffer] = made[buffer].data_ptr()
            arguments = recorded.copy()
            for position, buffer, offset in places:
                arguments[position] = addresses[buffer] + offset
            for position in tuples:
                arguments[position] = _filled(recorded[position], addresses)
            launcher(*arguments)
            for buffer in frees:
                del made[buffer]
        return [made[buffer].as_strided(*view) if view else made[buffer] for buffer, view in self.results]


def _allocator_of(device: torch.device) -> Any:
    """The one that Inductor's code calls. It skips the dispatcher, which is half of an allocation's time."""
    return getattr(torch._C._dynamo.guards, f"_empty_strided_{device.type}")


def _stream_of(device: torch.device) -> Callable[[], int]:
    return partial(torch._C._cuda_getCurrentRawStream, device.index) if device.type == "cuda" else lambda: 0


def _filled(parts: Sequence[Any], addresses: Sequence[int]) -> tuple[Any, ...]:
    return tuple([addresses[x.buffer] + x.offset if type(x) is _Place else x for x in parts])


def _place_of(x: object) -> _Place | None:
    """None for a constant. The tensor carries the mark, so that a recording keeps no memory alive."""
    return getattr(x, "_freesam_place", None)


def _mark(x: Tensor, buffer: int, offset: int = 0) -> None:
    vars(x)["_freesam_place"] = _Place(buffer, offset)


def _start_of(x: Tensor) -> int:
    return x.untyped_storage().data_ptr()


def _layout(x: Tensor) -> _Layout:
    return tuple(x.shape), x.stride(), x.dtype


class _Recorder(TorchFunctionMode):
    """Follows where each tensor's memory comes from, and notices any work that torch itself does."""

    def __init__(self, operands: Sequence[Tensor]) -> None:
        super().__init__()
        self.only_launches = True
        self._operands, self._device = len(operands), operands[0].device
        self._steps: list[_Step] = []
        self._made: dict[int, _Layout] = {}
        self._uses: dict[int, list[int]] = {}  # the steps that take each buffer
        for buffer, x in enumerate(operands):
            _mark(x, buffer)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), func.__name__
        tensors = [x for x in (result if type(result) is tuple else [result]) if isinstance(x, Tensor)]
        if name == "new_empty":
            buffer = self._operands + len(self._made)
            self._made[buffer] = _layout(result)
            _mark(result, buffer)
        elif not tensors:
            self.only_launches &= name in _QUESTIONS
        elif name not in _VIEWS or _start_of(tensors[0]) != _start_of(args[0]):
            self.only_launches = False
        elif place := _place_of(args[0]):
            for view in tensors:
                _mark(view, place.buffer, place.offset + view.data_ptr() - args[0].data_ptr())
        return result

    def note(self, launch: Launch) -> None:
        try:
            compiled = launch.build()
        except CompileError:
            self.only_launches = False
            return
        # As Triton calls a kernel's launcher, but without the metadata and the two hooks for profilers.
        grid = (*launch.grid, 1, 1)[:3]
        kernel = compiled.function, compiled.packed_metadata, None, None, None
        step = _Step([], compiled.run, [*grid, _STREAM, *kernel], [(len(grid), *_STREAM)], [], [])
        for position, argument in enumerate(launch.in_order(), len(step.arguments)):
            if isinstance(argument, tuple) and any(map(_place_of, argument)):
                step.tuples.append(position)
                argument = [self._use(x) or x for x in argument]
            elif place := self._use(argument):
                step.places.append((position, *place))
                argument = place
            step.arguments.append(argument)
        self._steps.append(step)

    def _use(self, x: object) -> _Place | None:
        if (place := _place_of(x)) and place.buffer in self._made:
            self._uses.setdefault(place.buffer, []).append(len(self._steps))
        return place

    def plan(self, results: Sequence[Tensor]) -> Plan | None:
        """None unless each result is in a buffer that the function has made and given to a kernel."""
        views = []
        for x in results:
            if (place := _place_of(x)) is None or place.buffer not in self._uses:
                return None
            is_whole = _layout(x) == self._made[place.buffer]
            views.append((place.buffer, () if is_whole else (x.shape, x.stride(), x.storage_offset())))
        kept, scratch, in_scratch = dict(views), 0, []
        for buffer, steps in self._uses.items():
            shape, _, dtype = layout = self._made[buffer]
            if (size := math.prod(shape) * dtype.itemsize) < _LARGE and buffer not in kept:
                in_scratch.append(_Place(buffer, scratch))
                scratch += size + -size % _ALIGNMENT
                continue
            self._steps[steps[0]].makes.append((buffer, layout))
            if buffer not in kept:
                self._steps[steps[-1]].frees.append(buffer)
        unmade, empty, stream = [0] * len(self._made), _allocator_of(self._device), _stream_of(self._device)
        return Plan(self._steps, scratch, in_scratch, views, unmade, empty, stream)


def record(function: Callable[..., Sequence[Tensor]], operands: Sequence[Tensor]) -> Plan | None:
    """None unless all that the function does is to allocate tensors and launch Triton kernels. Those must
    take each tensor as an argument or in a tuple, and not in a descriptor."""
    operands = [x.detach() for x in operands]  # one tensor may have been given twice
    recorder = _Recorder(operands)
    with noting(recorder.note), recorder:
        results = function(*operands)
    return recorder.plan(results) if recorder.only_launches else None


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

    real: if the function is a torch operator, its implementation.
    backend: if the function asks which kernels a device has, what it asks.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        real: Callable[..., Any] | None = None,
        backend: Callable[[torch.device], Hashable] = lambda device: None,
    ) -> None:
        self._function, self._real, self._backend = function, real or function, backend
        self._plans: dict[Hashable, Plan | None] = {}
        self._seen: set[Hashable] = set()

    def _key(self, operands: Sequence[Tensor], options: Hashable) -> Hashable:
        """All that a plan depends on, or None if this call can have no plan."""
        if _is_observed(operands) or not _is_on_current_gpu(operands[0]):
            return None
        try:
            layouts = [
                (x.shape, x.stride(), x.dtype, x.device, x.data_ptr() % 16, x.is_neg(), x.requires_grad)
                for x in operands
            ]
        except RuntimeError:  # a sparse or nested tensor
            return None
        return *layouts, options, self._backend(operands[0].device), torch.is_grad_enabled()

    def __call__(self, operands: Sequence[Tensor], *options: Hashable) -> Sequence[Tensor]:
        if (key := self._key(operands, options)) is None:
            return _as_tuple(self._function(*operands, *options))
        if (plan := self._plans.get(key)) is None and key in self._seen and key not in self._plans:
            plan = self._plans[key] = record(lambda *given: _as_tuple(self._real(*given, *options)), operands)
        if plan is not None:
            return plan.run(operands)
        results = _as_tuple(self._function(*operands, *options))
        if len(self._seen) > _LAYOUTS:
            self._plans, self._seen = {}, set()
        self._seen.add(key)
        return results


def _as_tuple(result: Tensor | tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return result if isinstance(result, tuple) else (result,)
