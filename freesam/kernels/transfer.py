"""Copies between NumPy arrays and a device, through a bounded amount of pinned memory.

Only pinned memory is copied at the bus's speed and without stopping the host. Every copy is queued on the
current stream of the GPU concerned.
"""

import functools
import itertools
import math
import threading
import weakref
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor

from freesam.kernels.forking import keep_private_across_fork

_MIB = 1 << 20
_SMALL = 1 << 16  # the driver sends this much from any memory without waiting for the stream
_SHARED = 4 * _MIB  # less is copied before other threads have woken
_PIECE = 16 * _MIB  # of an upload


@dataclass(eq=False)
class _Block:
    memory: Tensor
    copied: torch.cuda.Event | None = None  # the end of the last copy into it or out of it


def _pin(size: int) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)


class _Pool:
    """At most `limit` bytes from torch's pinned allocator, which rounds to powers of two and frees nothing.

    Blocks are never returned to torch, where they could not be counted.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._held: defaultdict[int, int] = defaultdict(int)  # bytes, by the size of the block
        self._idle: defaultdict[int, list[_Block]] = defaultdict(list)
        self._lock = threading.Lock()
        self.in_use: weakref.WeakValueDictionary[int, np.ndarray] = weakref.WeakValueDictionary()

    def acquire(self, shape: tuple[int, ...], dtype: np.dtype) -> tuple[np.ndarray, _Block] | None:
        """An array whose block returns to the pool when its last view is freed. None if the pool is full."""
        size = math.prod(shape) * dtype.itemsize
        with self._lock:
            block = self._take(1 << (max(size, 4096) - 1).bit_length())
            if block is None:
                return None
            idle = self._idle[block.memory.numel()]
        owner = block.memory.numpy()  # NumPy makes this the base of every view, and of their views
        give_back = weakref.finalize(owner, idle.append, block)  # no lock: the GC may run it while we hold it
        give_back.atexit = False  # the array is still alive then
        self.in_use[id(owner)] = owner
        return np.ndarray(shape, dtype, owner), block

    def _take(self, size: int) -> _Block | None:
        if block := self._reuse(size):
            return block
        # One size gets at most half, so that a program that keeps its results leaves room for other sizes.
        if self._held[size] + size <= self._limit // 2 and sum(self._held.values()) + size <= self._limit:
            try:
                block = _Block(_pin(size))
            except RuntimeError:  # the system's own limit
                self._limit = sum(self._held.values())
            else:
                self._held[size] += size
                return block
        larger = (self._reuse(other) for other in sorted(self._idle) if size < other <= 8 * size)
        return next(filter(None, larger), None)

    def _reuse(self, size: int) -> _Block | None:
        idle = self._idle[size]
        for index in reversed(range(len(idle))):  # the latest may still be in the CPU's cache
            copied = idle[index].copied
            if copied is None or copied.query():
                return idle.pop(index)
        return None


_results = _Pool(256 * _MIB)  # held for as long as the caller likes
_transit = _Pool(128 * _MIB)  # held during a copy
keep_private_across_fork(
    lambda: [array for ref in _results.in_use.valuerefs() if (array := ref()) is not None]
)


def _mark(device: torch.device, sleeps: bool = False) -> torch.cuda.Event:
    event = torch.cuda.Event(blocking=sleeps)
    event.record(torch.cuda.current_stream(device.index))
    return event


@functools.cache
def _numpy_dtype(dtype: torch.dtype) -> np.dtype:
    return torch.empty(0, dtype=dtype, device="cpu").numpy().dtype


@functools.cache
def _torch_dtype(dtype: np.dtype) -> torch.dtype:
    return torch.from_numpy(np.empty(0, dtype)).dtype


def to_device(array: np.ndarray, device: torch.device | str) -> Tensor:
    """A contiguous copy of an array of any strides. The array may be overwritten as soon as this returns."""
    device = torch.device(device)
    if device.type != "cuda" or array.nbytes <= _SMALL:
        # The private copy is never pinned, as the caller's array may be, so it is read before `to` returns.
        return torch.from_numpy(array.copy()).to(device, non_blocking=device.type == "cuda")
    out = torch.empty(array.shape, dtype=_torch_dtype(array.dtype), device=device)
    _upload(array, out)
    return out


def to_device_together(arrays: Sequence[np.ndarray], device: torch.device) -> list[Tensor]:
    """As `to_device` of each uint8 array, but for its shape. Small ones share a copy."""
    if device.type != "cuda" or len(arrays) == 1:
        return [to_device(array, device) for array in arrays]
    return _upload_together(arrays, device)


def _upload_together(arrays: Sequence[np.ndarray], device: torch.device) -> list[Tensor]:
    sizes = [array.size + -array.size % 16 for array in arrays]  # or a kernel would be compiled again
    if sum(sizes) > _PIECE:
        parts = arrays[: len(arrays) // 2], arrays[len(arrays) // 2 :]
        return [tensor for part in parts for tensor in to_device_together(part, device)]
    if not (acquired := _transit.acquire((sum(sizes),), np.dtype(np.uint8))):
        return [to_device(array, device) for array in arrays]
    staged, block = acquired
    for array, start in zip(arrays, itertools.accumulate(sizes, initial=0), strict=False):
        _copy(staged[start : start + array.size].reshape(array.shape), array)
    out = torch.from_numpy(staged).to(device, non_blocking=True, copy=True)
    block.copied = _mark(out.device)
    return list(out.split(sizes))


def _upload(array: np.ndarray, out: Tensor) -> None:
    if array.nbytes > _PIECE:
        rows = _PIECE // array[0].nbytes
        for first in range(0, len(array), rows or 1):
            piece = slice(first, first + rows) if rows else first
            _upload(array[piece], out[piece])
    elif acquired := _transit.acquire(array.shape, array.dtype):
        staged, block = acquired
        _copy(staged, array)
        out.copy_(torch.from_numpy(staged), non_blocking=True)
        block.copied = _mark(out.device)
    else:
        out.copy_(torch.from_numpy(array.copy()), non_blocking=True)


def _copy(target: np.ndarray, source: np.ndarray) -> None:
    """A photograph takes one thread as long as a quarter of the encoder, so torch's threads share it."""
    if source.nbytes < _SHARED or min(source.strides) < 0 or not source.flags.aligned:
        np.copyto(target, source)
        return
    if not source.flags.writeable:  # torch warns of such an array, as from Pillow, even if it only reads it
        fields = source.__array_interface__ | {"data": (source.ctypes.data, False)}
        source = np.asarray(SimpleNamespace(__array_interface__=fields))
    torch.from_numpy(target).copy_(torch.from_numpy(source))


class Download:
    """Starts to copy tensors to the host. Later work on the same stream may overwrite or free them."""

    def __init__(self, *tensors: Tensor, sleeps: bool = True) -> None:
        """sleeps: whether `wait` yields its core to other threads. Otherwise it spins, and returns sooner."""
        self._arrays: list[np.ndarray] = []
        self._staged: list[int] = []  # the arrays that must be copied out of their blocks
        self._lock = threading.Lock()
        blocks = [(tensor.device, self._start(tensor.detach())) for tensor in tensors]
        self._events = {
            device: _mark(device, sleeps) for device in {device for device, block in blocks if block}
        }
        for device, block in blocks:
            if block:
                block.copied = self._events[device]

    def _start(self, tensor: Tensor) -> _Block | None:
        acquired = None
        if tensor.is_cuda and tensor.numel():
            layout = tuple(tensor.shape), _numpy_dtype(tensor.dtype)
            acquired = _results.acquire(*layout)
            if acquired is None and (acquired := _transit.acquire(*layout)):
                self._staged.append(len(self._arrays))
        if acquired is None:
            self._arrays.append(tensor.contiguous().cpu().numpy())
            return None
        array, block = acquired
        torch.from_numpy(array).copy_(tensor, non_blocking=True)
        self._arrays.append(array)
        return block

    def is_done(self) -> bool:
        return all(event.query() for event in self._events.values())

    def wait(self) -> list[np.ndarray]:
        """The arrays, as from `to_numpy`. Thread-safe, and does not wait for work queued after them."""
        for event in self._events.values():
            event.synchronize()
        with self._lock:
            while self._staged:
                index = self._staged.pop()
                self._arrays[index] = self._arrays[index].copy()
            return list(self._arrays)


def to_numpy(*tensors: Tensor) -> list[np.ndarray]:
    """Writable C-contiguous arrays that no later call overwrites. A contiguous CPU tensor is not copied."""
    return Download(*tensors, sleeps=False).wait()
