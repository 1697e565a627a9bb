"""A quantized inference runtime for Segment Anything."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from freesam import automatic_mask_generator as automatic_mask_generator
    from freesam import modeling as modeling
    from freesam import predictor as predictor
    from freesam import utils as utils
    from freesam.accuracy import CheckReport, check
    from freesam.automatic import SamAutomaticMaskGenerator
    from freesam.embeddings import load_embedding, save_embedding
    from freesam.errors import FreesamError
    from freesam.io.images import read_image
    from freesam.jobs.api import embed, segment
    from freesam.jobs.report import JobReport
    from freesam.loader import load, save
    from freesam.models.graph_pass.rewrite import fuse_attention
    from freesam.optimization import optimize
    from freesam.patching import patch
    from freesam.predictor import SamPredictor
    from freesam.registry import (
        build_sam,
        build_sam_vit_b,
        build_sam_vit_h,
        build_sam_vit_l,
        sam_model_registry,
    )

__version__ = "0.1.0"
__all__ = [
    "CheckReport",
    "FreesamError",
    "JobReport",
    "SamAutomaticMaskGenerator",
    "SamPredictor",
    "build_sam",
    "build_sam_vit_b",
    "build_sam_vit_h",
    "build_sam_vit_l",
    "check",
    "embed",
    "fuse_attention",
    "load",
    "load_embedding",
    "optimize",
    "patch",
    "read_image",
    "sam_model_registry",
    "save",
    "save_embedding",
    "segment",
]

# Names are imported on first use (PEP 562): torch takes seconds, and `freesam --help` should not.
_HOMES = {
    "CheckReport": "freesam.accuracy",
    "FreesamError": "freesam.errors",
    "JobReport": "freesam.jobs.report",
    "SamAutomaticMaskGenerator": "freesam.automatic",
    "SamPredictor": "freesam.predictor",
    "build_sam": "freesam.registry",
    "build_sam_vit_b": "freesam.registry",
    "build_sam_vit_h": "freesam.registry",
    "build_sam_vit_l": "freesam.registry",
    "check": "freesam.accuracy",
    "embed": "freesam.jobs.api",
    "fuse_attention": "freesam.models.graph_pass.rewrite",
    "load": "freesam.loader",
    "load_embedding": "freesam.embeddings",
    "optimize": "freesam.optimization",
    "patch": "freesam.patching",
    "read_image": "freesam.io.images",
    "sam_model_registry": "freesam.registry",
    "save": "freesam.loader",
    "save_embedding": "freesam.embeddings",
    "segment": "freesam.jobs.api",
}
# `import segment_anything` is enough to reach its modules, so the same goes for their mirrors.
_MIRRORS = ("automatic_mask_generator", "modeling", "predictor", "utils")

if not TYPE_CHECKING:  # hidden, so that type checkers still catch a misspelt name

    def __getattr__(name: str) -> object:
        if name in _MIRRORS:
            return import_module(f"freesam.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'freesam' has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(_HOMES[name]), name)
        return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, *_MIRRORS})
