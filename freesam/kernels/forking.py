"""Giving a forked child its own copy of arrays in pinned memory.

The driver maps pinned memory as shared. Left alone, a child that was handed a mask would see it overwritten
by the parent's next result, and the parent would see the child's writes.

Copying each result out of pinned memory would be simpler, but slows every click: three masks of 1800 x 1200
take an AMD EPYC 0.3 ms at best, and several times that in memory that is new to the process.
"""

import ctypes
import mmap
import os
import sys
import threading
from collections.abc import Callable, Iterable

import numpy as np

_MAP_FIXED = 0x10  # on Linux, the only system with both fork and CUDA


def keep_private_across_fork(arrays: Callable[[], Iterable[np.ndarray]]) -> None:
    """At every fork, copy the pages of the contiguous `arrays()`, and put the copies in their place in the
    child."""
    forking = threading.local()

    def before() -> None:
        forking.pages = []
        for array in arrays():
            start = array.ctypes.data // mmap.PAGESIZE * mmap.PAGESIZE
            size = -((start - array.ctypes.data - array.nbytes) // mmap.PAGESIZE) * mmap.PAGESIZE
            forking.pages.append((start, ctypes.string_at(start, size)))

    def in_parent() -> None:
        forking.pages = []

    def in_child() -> None:
        for start, content in forking.pages:
            _map_private(start, len(content))
            ctypes.memmove(start, content, len(content))
        forking.pages = []

    if sys.platform == "linux":
        os.register_at_fork(before=before, after_in_parent=in_parent, after_in_child=in_child)


def _map_private(start: int, size: int) -> None:
    call = ctypes.CDLL(None, use_errno=True).mmap
    call.restype = ctypes.c_void_p
    call.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
    if call(start, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, 0) != start:
        raise OSError(ctypes.get_errno(), "cannot give the forked process its own copy of a result")
