"""Processes that work for a job's threads, so that the thread that feeds a GPU seldom waits for the GIL."""

import os
import pickle
import queue
import socket
import struct
import subprocess
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np

from freesam import processes
from freesam.errors import FreesamError

_MOST = 14  # enough for PNG files and overlays at a GPU's rate
_FEWEST_IMAGES = 100  # a smaller job is over before they would repay their start
_OUT_OF_BAND = 1 << 16  # a larger array is sent from its own memory, since a copy would hold the GIL
_HEADER = struct.Struct("2Q")  # the bytes and the parts of a message

T = TypeVar("T")


def helpers_for(images: int) -> int:
    """How many are worth starting for a job on a GPU."""
    return min(max(0, processes.cores_to_share() - 2), _MOST) if images >= _FEWEST_IMAGES else 0


class Helpers:
    def __init__(self) -> None:
        self._started: list[tuple[subprocess.Popen[bytes], socket.socket]] = []
        self._idle: queue.SimpleQueue[socket.socket] = queue.SimpleQueue()

    def __len__(self) -> int:
        return len(self._started)

    def start(self, count: int) -> None:
        """Does not wait for them."""
        for _ in range(count):
            ours, theirs = socket.socketpair()
            ours.setblocking(True)  # whatever the program's default timeout
            with theirs:
                descriptor = theirs.fileno()
                process = processes.start(serve, descriptor, stdout=subprocess.DEVNULL, pass_fds=[descriptor])
            self._started.append((process, ours))
            self._idle.put(ours)

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call a module's function in the next free process, from any thread."""
        channel = self._idle.get()
        try:
            _send(channel, (function, arguments))
            result, error = _receive(channel)
        except (EOFError, ConnectionError):
            raise FreesamError(
                "one of the job's processes died, perhaps for lack of memory: run the job again to resume"
            ) from None
        finally:
            self._idle.put(channel)
        if error is not None:
            raise error
        return result

    def close(self) -> None:
        for process, _ in self._started:
            process.kill()
        for process, channel in self._started:
            process.communicate()
            channel.close()


def serve(descriptor: int) -> None:
    """A helper's whole life."""
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    with socket.socket(fileno=descriptor) as channel, suppress(EOFError, ConnectionError):
        channel.setblocking(True)
        while True:
            _send(channel, _answer(*_receive(channel)))


def _answer(
    function: Callable[..., object], arguments: tuple[object, ...]
) -> tuple[object, Exception | None]:
    try:
        return function(*arguments), None
    except Exception as error:
        error.add_note(traceback.format_exc())
        return None, error


def _exit_with_parent() -> None:
    """Even in the middle of a call: a killed job's lock is free, so nothing may write any more."""
    os.read(0, 1)  # returns once the other end is closed
    os._exit(1)


def _send(channel: socket.socket, value: object) -> None:
    large: list[memoryview] = []

    def is_in_band(buffer: pickle.PickleBuffer) -> bool:
        if (raw := buffer.raw()).nbytes >= _OUT_OF_BAND:
            large.append(raw)
        return raw.nbytes < _OUT_OF_BAND

    data = pickle.dumps(value, 5, buffer_callback=is_in_band)
    sizes = [len(data), *map(len, large)]
    table = struct.pack(f"{len(sizes)}Q", *sizes)
    channel.sendall(_HEADER.pack(len(table) + sum(sizes), len(sizes)) + table + data)
    for part in large:
        channel.sendall(part)


def _receive(channel: socket.socket) -> Any:
    size, count = _HEADER.unpack(_read(channel, _HEADER.size))
    body, start, parts = _read(channel, size), 8 * count, []
    for length in struct.unpack_from(f"{count}Q", body):
        parts.append(body[start : start + length])
        start += length
    return pickle.loads(parts[0], buffers=parts[1:])


def _read(channel: socket.socket, size: int) -> memoryview:
    """Usually in one system call, because each one passes the GIL on."""
    whole = rest = np.empty(size, np.uint8).data
    while rest:
        if not (count := channel.recv_into(rest, 0, socket.MSG_WAITALL)):
            raise EOFError
        rest = rest[count:]
    return whole
