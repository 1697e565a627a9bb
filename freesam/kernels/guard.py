"""Falling back to a slower kernel, with a warning, when one of a backend's kernels does not compile."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

from freesam.errors import FallbackWarning
from freesam.kernels.backend import KERNELS, Backend
from freesam.kernels.precompile import CompileError


def guarded(kernels: Backend, spare: Backend) -> Backend:
    """`kernels`, each of which now falls back to `spare`'s if it does not compile."""
    for name in KERNELS:
        setattr(kernels, name, _or_else(name, getattr(kernels, name), getattr(spare, name), kernels.failures))
    return kernels


def _or_else(name: str, fast: Callable[..., Any], slow: Callable[..., Any], failures: dict[str, str]) -> Any:
    @functools.wraps(fast)
    def run(*arguments: Any, **options: Any) -> Any:
        if name not in failures:
            try:
                return fast(*arguments, **options)
            except CompileError as error:
                warnings.warn(f"running a slower {name}: {error}", FallbackWarning, stacklevel=2)
                # If it is too large, other shapes may fit, and Triton caches this failure.
                if not error.too_large:
                    failures[name] = str(error)
        return slow(*arguments, **options)

    return run
