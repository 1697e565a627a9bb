"""Where the classes in older releases' pickles are now. A pickle names each class by its module."""

import pkgutil
import sys
from types import ModuleType
from typing import Any

_MOVED = {
    "automatic": {"SamAutomaticMaskGenerator": "automatic_mask_generator:SamAutomaticMaskGenerator"},
    "layers.vit_attention": dict.fromkeys(
        ("FusedAttention", "FusedGridAttention"), "layers.attention:FusedAttention"
    ),
    "models.graph_pass.report": {"AttentionReport": "optimization.graph_pass.report:AttentionReport"},
    "models.graph_pass.rewrite": {"fuse_attention": "optimization.graph_pass.rewrite:fuse_attention"},
    "models.sam_ends": {name: f"models.sam.ends:{name}" for name in ("FusedNeck", "FusedPatchEmbed")},
    "models.vit": {},
    "models.vit.blocks": {
        name: f"optimization.blocks:{name}" for name in ("OptimizedBlock", "_blank", "refuse_attentions")
    },
    "models.vit.stack": {"OptimizedStack": "optimization.stack:OptimizedStack"},
    "models.vit.whole_sam": {"OptimizedImageEncoder": "optimization.whole_sam:OptimizedImageEncoder"},
}


class _Forwarding(ModuleType):
    """Imports nothing until a pickle asks it for a class."""

    def __getattr__(self, name: str) -> Any:
        places = _MOVED[self.__name__.removeprefix("freesam.")]
        if name not in places:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return pkgutil.resolve_name(f"freesam.{places[name]}")


def register() -> None:
    sys.modules.update({f"freesam.{name}": _Forwarding(f"freesam.{name}") for name in _MOVED})
