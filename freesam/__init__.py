"""A quantized inference runtime for Segment Anything."""

import lazy_loader

from freesam import moved

__version__ = "0.1.0"

# The names of __init__.pyi are imported on first use: torch takes seconds, and `freesam --help` should not.
__getattr__, __dir__, _names = lazy_loader.attach_stub(__name__, __file__)
# As in segment-anything, these modules are reachable without an import of their own.
__all__ = [
    name for name in _names if name not in ("automatic_mask_generator", "modeling", "predictor", "utils")
]

moved.register()
