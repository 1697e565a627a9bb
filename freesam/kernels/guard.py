"""Going on, more slowly and with a warning, when one of a back end's kernels does not compile."""

import functools
import inspect
import warnings
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from freesam.errors import FallbackWarning
from freesam.kernels.ahead import CompileError


def _or_else(fast: Callable[..., Any], slow: Callable[..., Any]) -> Callable[..., Any]:
    compiles = True

    @functools.wraps(fast)
    def run(*arguments: Any, **options: Any) -> Any:
        nonlocal compiles
        if compiles:
            try:
                return fast(*arguments, **options)
            except CompileError as error:
                warnings.warn(f"running a slower {fast.__name__}: {error}", FallbackWarning, stacklevel=2)
                compiles = error.too_large  # other shapes may fit, and Triton remembers this one's fate
        return slow(*arguments, **options)

    return run


class Guarded(ModuleType):
    """A copy of `kernels` whose functions give way to those of the same name in `spares`."""

    def __init__(self, kernels: ModuleType, spares: Mapping[str, Any]) -> None:
        super().__init__(kernels.__name__)
        for name, value in vars(kernels).items():
            has_spare = inspect.isfunction(value) and name in spares
            setattr(self, name, _or_else(value, spares[name]) if has_spare else value)
