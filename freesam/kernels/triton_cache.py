"""Notes that we keep in Triton's cache, so that clearing that cache also clears them."""

import contextlib
import hashlib
import importlib
import threading
from typing import Any

import freesam

_hashing = threading.Lock()


def _digest(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()


class Notes:
    """What is known of this freesam and this Triton on a GPU of one capability."""

    def __init__(self, capability: tuple[int, int]) -> None:
        triton, cache = importlib.import_module("triton"), importlib.import_module("triton.runtime.cache")
        self._folder: Any = cache.get_cache_manager(
            _digest(freesam.__version__, triton.__version__, capability)
        )

    def has(self, *facts: object) -> bool:
        return bool(self._folder.get_file(_digest(*facts)))

    def add(self, *facts: object) -> None:
        self._folder.put("", _digest(*facts))


def hash_triton() -> None:
    """Have Triton hash its own library, of some 400 MB, as it does once before it looks into its cache."""
    with _hashing, contextlib.suppress(ImportError, AttributeError):
        importlib.import_module("triton.runtime.cache").triton_key()
