"""segment-anything's names, imported without torchvision.

segment-anything takes four functions from torchvision, whose import brings in torch's compiler and takes
longer than torch's own. A first mask needs none of them, so here each imports it when it is first called.
"""

import builtins
import importlib
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

_USERS_OF_TORCHVISION = ("segment_anything.automatic_mask_generator", "segment_anything.utils.transforms")
_FUNCTIONS = {"batched_nms", "box_area", "resize", "to_pil_image"}


def _deferred(module: str, name: str) -> Callable[..., Any]:
    return lambda *args, **kwargs: getattr(importlib.import_module(module), name)(*args, **kwargs)


def _import(
    name: str, scope: Any = None, local: Any = None, names: Sequence[str] = (), level: int = 0
) -> Any:
    if name.startswith("torchvision.") and names and _FUNCTIONS.issuperset(names):
        return SimpleNamespace(**{function: _deferred(name, function) for function in names})
    return builtins.__import__(name, scope, local, names, level)


class _Loader(SourceFileLoader):
    """Runs a module with an `import` statement of its own, so that no other module is touched."""

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": _import}
        super().exec_module(module)


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in _USERS_OF_TORCHVISION else None
        if spec is None or not isinstance(spec.loader, SourceFileLoader):
            return None
        spec.loader = _Loader(name, spec.loader.path)
        return spec


_finder = _Finder()
sys.meta_path.insert(0, _finder)
try:
    from segment_anything import SamAutomaticMaskGenerator, SamPredictor, sam_model_registry
    from segment_anything.modeling import ImageEncoderViT, MaskDecoder, PromptEncoder, Sam, TwoWayTransformer
    from segment_anything.modeling.common import LayerNorm2d
    from segment_anything.utils import amg
    from segment_anything.utils.transforms import ResizeLongestSide
finally:
    sys.meta_path.remove(_finder)

__all__ = [
    "ImageEncoderViT",
    "LayerNorm2d",
    "MaskDecoder",
    "PromptEncoder",
    "ResizeLongestSide",
    "Sam",
    "SamAutomaticMaskGenerator",
    "SamPredictor",
    "TwoWayTransformer",
    "amg",
    "sam_model_registry",
    "with_fp32_pixel_statistics",
]

_PIXEL_STATISTICS = {"pixel_mean": (123.675, 116.28, 103.53), "pixel_std": (58.395, 57.12, 57.375)}


def with_fp32_pixel_statistics(sam: Sam) -> Sam:
    """Mend a new Sam, which rounds its pixel mean and deviation to torch's default dtype."""
    for name, values in _PIXEL_STATISTICS.items():
        if (held := sam.get_buffer(name)).dtype != torch.float32:
            setattr(sam, name, held.new_tensor(values, dtype=torch.float32).view_as(held))
    return sam
