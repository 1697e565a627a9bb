"""`sam_model_registry` and `build_sam*`: segment-anything's ways to build a model, giving freesam's."""

from collections.abc import Callable

import torch

from freesam import stock
from freesam.checkpoints.converted import is_converted
from freesam.checkpoints.read import read_encoder_size
from freesam.checkpoints.sources import Source, locate
from freesam.errors import FreesamError
from freesam.loader import load
from freesam.quantize.convert import convert_sam
from freesam.stock import Sam
from freesam.torch_state import torch_defaults

_SIZES = {"vit_b": (768, 12), "vit_l": (1024, 24), "vit_h": (1280, 32)}  # width and blocks


def _require_size(name: str, path: Source, width: int, depth: int) -> None:
    # Pruning narrows an encoder and keeps its blocks: SlimSAM is a vit_b.
    found = next((key for key, size in _SIZES.items() if width <= size[0] and depth == size[1]), None)
    if found is None:
        raise FreesamError(
            f"{path}: asked for as {name}, but its encoder has {depth} blocks of width {width}: "
            "use freesam.load, which takes any size"
        )
    if found != name:
        raise FreesamError(
            f"{path}: asked for as {name}, but it is a ViT-{found[-1].upper()} checkpoint: "
            f"use sam_model_registry[{found!r}] or freesam.load"
        )


def require_size(name: str, source: Source, sam: Sam) -> None:
    """Refuse a model that is not of the registry's size `name`."""
    _require_size(name, source, sam.image_encoder.pos_embed.shape[-1], len(sam.image_encoder.blocks))


@torch_defaults()
def _build(name: str, checkpoint: Source | None = None) -> Sam:
    """An int8 model on the CPU; without a checkpoint, an untrained fp32 one for `load_state_dict`."""
    if checkpoint is None:
        untrained = stock.with_fp32_pixel_statistics(stock.sam_model_registry[name]())
        return convert_sam(untrained, precision="fp32", device=torch.device("cpu"))
    path = locate(checkpoint)
    if not is_converted(path):
        _require_size(name, path, *read_encoder_size(path))  # before the slow conversion
    sam = load(path, device="cpu")
    require_size(name, path, sam)
    return sam


def build_sam_vit_b(checkpoint: Source | None = None) -> Sam:
    """ViT-B on the CPU: int8 from a checkpoint, or else untrained and fp32."""
    return _build("vit_b", checkpoint)


def build_sam_vit_l(checkpoint: Source | None = None) -> Sam:
    """ViT-L on the CPU: int8 from a checkpoint, or else untrained and fp32."""
    return _build("vit_l", checkpoint)


def build_sam_vit_h(checkpoint: Source | None = None) -> Sam:
    """ViT-H on the CPU: int8 from a checkpoint, or else untrained and fp32."""
    return _build("vit_h", checkpoint)


def build_sam(checkpoint: Source | None = None) -> Sam:
    """segment-anything's default model, ViT-H."""
    return build_sam_vit_h(checkpoint)


sam_model_registry: dict[str, Callable[..., Sam]] = {
    "default": build_sam_vit_h,
    "vit_h": build_sam_vit_h,
    "vit_l": build_sam_vit_l,
    "vit_b": build_sam_vit_b,
}
