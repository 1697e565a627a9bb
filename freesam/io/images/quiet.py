"""Keeps the decoders' warnings about damaged metadata off stderr, without muting any other code.

`warnings.catch_warnings` is not safe among threads: with four readers, it left the whole program muted in 41
of 50 runs. The filters here stay in place, and match only in a thread that is reading an image.
"""

import ctypes
import logging
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

from PIL import Image

_reading = ContextVar("reading", default=False)
_lock = threading.Lock()
_libtiff_readers = 0
_libtiff_handler: int | None = None


class _MatchesWhileReading(type):
    def __subclasscheck__(cls, subclass: type) -> bool:
        return _reading.get()


class WhileReading(Warning, metaclass=_MatchesWhileReading):
    """As a filter's category: every warning of a thread that is inside `quiet`."""


_FILTER = ("ignore", None, WhileReading, None, 0)


def _not_reading(record: logging.LogRecord) -> bool:
    return not _reading.get()


for _name in ("tifffile", "imagecodecs", "PIL.TiffImagePlugin"):
    logging.getLogger(_name).addFilter(_not_reading)


@contextmanager
def quiet() -> Iterator[None]:
    """Drop this thread's warnings and the decoders' log records."""
    with _lock:
        if _FILTER not in warnings.filters[:1]:
            warnings.simplefilter("ignore", WhileReading)
    token = _reading.set(True)
    try:
        yield
    finally:
        _reading.reset(token)


@contextmanager
def quiet_libtiff() -> Iterator[None]:
    """Stop Pillow's libtiff from printing the errors that it also returns, until the last reader leaves."""
    global _libtiff_readers, _libtiff_handler
    with _lock:
        if _libtiff_readers == 0:
            _libtiff_handler = _handler_setter()(None)
        _libtiff_readers += 1
    try:
        yield
    finally:
        with _lock:
            _libtiff_readers -= 1
            if _libtiff_readers == 0:
                _handler_setter()(_libtiff_handler)


@cache
def _handler_setter() -> Callable[[int | None], int | None]:
    try:
        setter = ctypes.CDLL(Image.core.__file__).TIFFSetErrorHandler
    except (OSError, AttributeError):  # a Pillow without libtiff, or with its symbols hidden
        return lambda handler: None
    setter.argtypes, setter.restype = [ctypes.c_void_p], ctypes.c_void_p
    return setter
