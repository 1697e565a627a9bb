"""Recording a function's allocations and launches as a `Plan`, which repeats them on other tensors."""

import copy
import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from freesam.kernels.ops.library import IMPLEMENTATIONS
from freesam.kernels.precompile import CompileError, Launch, noting

_LARGE = 32 << 20  # bytes from which a scratch tensor is freed as soon as it can be
_ALIGNMENT = 256  # within the block that the smaller ones share
_VIEWS = {"__get__", "__getitem__", "contiguous", "flatten", "transpose", "unbind", "unflatten", "view"}
_QUESTIONS = {"__get__", "__len__", "data_ptr", "dim", "is_contiguous", "numel", "stride"}
# With one of these attributes set, Triton's launcher has work of its own to do at each launch.
_PER_LAUNCH = "global_scratch_size", "profile_scratch_size", "gsan_enabled"

_Layout = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]  # shape, strides and dtype


class _Place(NamedTuple):
    """An address. The buffers are numbered: first the operands, and then those that the function makes."""

    buffer: int
    offset: int


_STREAM = object()  # stands for the current stream's handle


class Plan:
    """Allocations and launches, as a Python function with no loop or branch. Unlike a CUDA graph, it holds no
    memory between runs.

    In `source`, `at3` is the address of buffer 3, and `made3` is its tensor if it has one to itself.
    """

    def __init__(self, operands: int, lines: Sequence[str], constants: dict[str, Any]) -> None:
        parameters = ", ".join(f"at{buffer}" for buffer in range(operands))
        self.source = "\n    ".join([f"def plan({parameters}):", *lines])
        defined: dict[str, Callable[..., Sequence[Tensor]]] = {}
        exec(self.source, constants, defined)
        self._function = defined["plan"]

    def run(self, addresses: Sequence[int]) -> Sequence[Tensor]:
        """addresses: of the operands, whose GPU must be the current one."""
        return self._function(*addresses)


def _allocator_of(device: torch.device) -> Any:
    """The one that Inductor's code calls. It skips the dispatcher, which is half of an allocation's time."""
    return getattr(torch._C._dynamo.guards, f"_empty_strided_{device.type}")


def _stream_of(device: torch.device) -> Callable[[], int]:
    return partial(torch._C._cuda_getCurrentRawStream, device.index) if device.type == "cuda" else lambda: 0


def _unwrapped(launcher: Any, arguments: Sequence[Any]) -> tuple[Any, Sequence[Any]]:
    """The C function behind one of Triton's launchers, and the arguments that the launcher would give it.
    They differ between Triton's releases, so we call a copy of the launcher that only reports them."""
    if not hasattr(launcher, "launch") or any(getattr(launcher, name, None) for name in _PER_LAUNCH):
        return launcher, arguments
    asked, passed_on = copy.copy(launcher), list[Any]()
    asked.launch = lambda *given: passed_on.extend(given)
    asked(*arguments)
    return launcher.launch, passed_on


def _place_of(x: object) -> _Place | None:
    """None for a constant. The tensor carries the mark, so that a recording keeps no memory alive."""
    return getattr(x, "_freesam_place", None)


def _varies(x: object) -> bool:
    """Whether an argument differs from run to run."""
    return any(map(_varies, x)) if isinstance(x, tuple) else x is _STREAM or _place_of(x) is not None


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
        self._steps: list[str] = []  # the source of each launch
        self._constants: dict[str, Any] = {}
        self._made: dict[int, _Layout] = {}
        self._uses: dict[int, list[int]] = {}  # the steps that take each buffer
        for buffer, x in enumerate(operands):
            _mark(x, buffer)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if real := IMPLEMENTATIONS.get(func):
            with self:
                return real(*args)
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
        kernel = compiled.function, compiled.packed_metadata, None, None, None
        arguments = *(*launch.grid, 1, 1)[:3], _STREAM, *kernel, *launch.in_order()
        self._steps.append(self._call(*_unwrapped(compiled.run, arguments)))

    def _call(self, function: Callable[..., Any], arguments: Sequence[Any]) -> str:
        return f"{self._source(function)}({', '.join(map(self._source, arguments))})"

    def _source(self, x: object) -> str:
        """The expression that stands for `x` in the plan."""
        if x is _STREAM:
            return "stream"
        if place := _place_of(x):
            if place.buffer in self._made:
                self._uses.setdefault(place.buffer, []).append(len(self._steps))
            return f"at{place.buffer}" + (f" + {place.offset}" if place.offset else "")
        if isinstance(x, tuple) and _varies(x):
            return f"({', '.join(map(self._source, x))},)"
        if x is None or type(x) in (bool, int):
            return repr(x)
        self._constants[name := f"constant{len(self._constants)}"] = x
        return name

    def plan(self, results: Sequence[Tensor]) -> Plan | None:
        """None unless each result is in a buffer that the function has made and given to a kernel."""
        returned, kept = [], set()
        for x in results:
            if (place := _place_of(x)) is None or place.buffer not in self._uses:
                return None
            view = f".as_strided({tuple(x.shape)}, {x.stride()}, {x.storage_offset()})"
            returned.append(f"made{place.buffer}" + view * (_layout(x) != self._made[place.buffer]))
            kept.add(place.buffer)
        empty, steps = _allocator_of(self._device), [[call] for call in self._steps]
        shared, in_shared = 0, []
        for buffer, uses in self._uses.items():
            shape, _, dtype = layout = self._made[buffer]
            if (size := math.prod(shape) * dtype.itemsize) < _LARGE and buffer not in kept:
                in_shared.append(f"at{buffer} = start + {shared}")
                shared += size + -size % _ALIGNMENT
                continue
            steps[uses[0]].insert(0, f"at{buffer} = (made{buffer} := {self._call(empty, layout)}).data_ptr()")
            if buffer not in kept:
                steps[uses[-1]].append(f"del made{buffer}")
        lines = [f"stream = {self._call(_stream_of(self._device), ())}"]
        if in_shared:  # the name `shared` keeps the block alive until the plan returns
            block = self._call(empty, ((shared,), (1,), torch.uint8))
            lines += [f"start = (shared := {block}).data_ptr()", *in_shared]
        lines += [*itertools.chain(*steps), f"return [{', '.join(returned)}]"]
        return Plan(self._operands, lines, self._constants)


def record(function: Callable[..., Sequence[Tensor]], operands: Sequence[Tensor]) -> Plan | None:
    """None unless all that the function does is to allocate tensors and launch Triton kernels, directly or
    in freesam's operators. It must give those their arguments by position. The kernels must take each tensor
    as an argument or in a tuple, and not in a descriptor."""
    operands = [x.detach() for x in operands]  # one tensor may have been given twice
    recorder = _Recorder(operands)
    with noting(recorder.note), recorder:
        results = function(*operands)
    return recorder.plan(results) if recorder.only_launches else None
