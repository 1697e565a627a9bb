"""A quantized inference runtime for Segment Anything."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from freesam.accuracy import CheckReport, check
    from freesam.errors import FreesamError
    from freesam.io.images import read_image
    from freesam.loader import load, save
    from freesam.models.graph_pass.rewrite import fuse_attention
    from freesam.optimization import optimize
    from freesam.predictor import SamPredictor
    from freesam.registry import sam_model_registry

__version__ = "0.1.0"
__all__ = [
    "CheckReport",
    "FreesamError",
    "SamPredictor",
    "check",
    "fuse_attention",
    "load",
    "optimize",
    "read_image",
    "sam_model_registry",
    "save",
]

# Names are imported on first use (PEP 562): torch takes seconds, and `freesam --help` should not.
_HOMES = {
    "CheckReport": "freesam.accuracy",
    "FreesamError": "freesam.errors",
    "SamPredictor": "freesam.predictor",
    "check": "freesam.accuracy",
    "fuse_attention": "freesam.models.graph_pass.rewrite",
    "load": "freesam.loader",
    "optimize": "freesam.optimization",
    "read_image": "freesam.io.images",
    "sam_model_registry": "freesam.registry",
    "save": "freesam.loader",
}

if not TYPE_CHECKING:  # hidden, so that type checkers still catch a misspelt name

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'freesam' has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(_HOMES[name]), name)
        return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
