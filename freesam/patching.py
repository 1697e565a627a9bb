"""`freesam.patch`: our names inside segment-anything and sam2, for code whose imports cannot be edited."""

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
_SAM2_MODULES = (
    "sam2.automatic_mask_generator",
    "sam2.build_sam",
    "sam2.sam2_image_predictor",
    "sam2.sam2_video_predictor",
)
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


def _sam2_replacements() -> dict[str, dict[str, Any]]:
    """Meta's package keeps its other names, such as those for training. Without one, ours takes its place."""
    ours = {path: import_module(f"freesam.{path}") for path in _SAM2_MODULES}
    try:
        for path in _SAM2_MODULES:
            import_module(path)
    except (ImportError, RuntimeError):  # the latter: its check that it is not run from beside its source
        for path in ("sam2", *_SAM2_MODULES, "sam2.utils", "sam2.utils.misc", "sam2.utils.transforms"):
            sys.modules[path] = import_module(f"freesam.{path}")
    return {path: {name: getattr(module, name) for name in module.__all__} for path, module in ours.items()}


def patch() -> None:
    """From now on, `segment_anything` and `sam2` give freesam's builders, predictors and mask generators.

    Call it before importing the library that uses them. A module that has imported one of those names already
    keeps the original, and a FallbackWarning names it. A second call changes nothing.
    """
    originals = []
    with _PATCHING:
        for path, names in (_REPLACEMENTS | _sam2_replacements()).items():
            for module in map(import_module, (path, "segment_anything") if path in _REPLACEMENTS else [path]):
                for name, ours in names.items():
                    if (original := getattr(module, name, None)) is not ours:
                        setattr(module, name, ours)
                        originals.append(original)
    if early := _holders({id(original) for original in originals if original is not None}):
        warnings.warn(
            f"the original, slower names stay in use in {', '.join(early)}, which imported them "
            "earlier: call freesam.patch() before those imports",
            FallbackWarning,
            stacklevel=2,
        )


def _holders(originals: set[int]) -> list[str]:
    """The other modules that have one of these objects among their globals."""
    packages = "freesam", "sam2", "segment_anything"
    return sorted(
        name
        for name, module in sys.modules.copy().items()
        if issubclass(type(module), ModuleType) and name.partition(".")[0] not in packages
        # Not vars(), which would make a lazy module load itself.
        if not originals.isdisjoint(map(id, list(ModuleType.__getattribute__(module, "__dict__").values())))
    )
