"""`freesam.patch`: our drop-in names inside segment-anything, for code whose imports cannot be edited."""

import sys
import threading
import warnings
from importlib import import_module
from types import ModuleType
from typing import Any

from freesam import registry
from freesam.automatic_mask_generator import SamAutomaticMaskGenerator
from freesam.errors import FallbackWarning
from freesam.predictor import SamPredictor

_BUILDERS = ("build_sam", "build_sam_vit_b", "build_sam_vit_h", "build_sam_vit_l")
_PATCHING = threading.Lock()


def _registry() -> dict[str, Any]:
    """Ours, with any further models of a fork."""
    ours, theirs = registry.sam_model_registry, registry.stock_registry
    return ours if theirs.keys() <= ours.keys() else theirs | ours


# The names to replace in each module. Its package offers them too.
_REPLACEMENTS: dict[str, dict[str, Any]] = {
    "segment_anything.automatic_mask_generator": {"SamAutomaticMaskGenerator": SamAutomaticMaskGenerator},
    "segment_anything.build_sam": {
        "sam_model_registry": _registry(),
        **{name: getattr(registry, name) for name in _BUILDERS},
    },
    "segment_anything.predictor": {"SamPredictor": SamPredictor},
}


def patch() -> None:
    """From now on, `segment_anything` gives freesam's registry, builders, predictor and mask generator.

    Call it before importing the library that uses them. A module that has imported one of those names already
    keeps the original, and a FallbackWarning names it. A second call changes nothing.
    """
    originals = []
    with _PATCHING:
        for path, names in _REPLACEMENTS.items():
            for module in (import_module(path), import_module(path.partition(".")[0])):
                for name, ours in names.items():
                    if (original := getattr(module, name, None)) is not ours:
                        setattr(module, name, ours)
                        originals.append(original)
    if early := _holders({id(original) for original in originals if original is not None}):
        warnings.warn(
            f"segment-anything's own, slower names stay in use in {', '.join(early)}, which imported them "
            "earlier: call freesam.patch() before those imports",
            FallbackWarning,
            stacklevel=2,
        )


def _holders(originals: set[int]) -> list[str]:
    """The other modules that have one of these objects among their globals."""
    packages = {"freesam", *(path.partition(".")[0] for path in _REPLACEMENTS)}
    return sorted(
        name
        for name, module in sys.modules.copy().items()
        if issubclass(type(module), ModuleType) and name.partition(".")[0] not in packages
        # Not vars(), which would make a lazy module load itself.
        if not originals.isdisjoint(map(id, list(ModuleType.__getattribute__(module, "__dict__").values())))
    )
