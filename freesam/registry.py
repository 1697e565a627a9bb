"""`sam_model_registry` and `build_sam*`: segment-anything's ways to build a model, giving freesam's."""

import textwrap
from collections.abc import Callable
from pathlib import Path

import torch
from segment_anything import sam_model_registry as stock_registry
from segment_anything.modeling import Sam

from freesam.checkpoints.converted import is_converted
from freesam.checkpoints.quantized import int8_layers
from freesam.checkpoints.sources import Source, locate
from freesam.checkpoints.tensors import Tensors, read_tensors
from freesam.errors import FreesamError, prefixed
from freesam.loader import load
from freesam.models.family import family_of, hub_ids
from freesam.models.sam import architecture, forks, sizes
from freesam.models.sam.convert import convert_sam
from freesam.models.sam.fork_encoder import ForkImageEncoder
from freesam.models.sam.layouts import to_stock_names
from freesam.models.sam.relatives import refuse_relatives
from freesam.models.sam.shapes import encoder_size
from freesam.optimization.swap import optimize
from freesam.torch_state import torch_defaults


def _untrained(name: str) -> Sam:
    """The float model that the installed segment-anything builds, which in SAM-HQ has the HQ decoder."""
    try:
        sam = architecture.with_fp32_pixel_statistics(stock_registry[name]())
    except TypeError:  # MedSAM's builders insist on a checkpoint
        sam = architecture.build(sizes.released(name), "cpu")
    return sam.float().eval()


def _build_hq(name: str, tensors: Tensors) -> Sam | None:
    """SAM-HQ with int8 blocks, if that is what the file holds and what the installed fork builds."""
    is_possible = forks.ENCODER_GIVES_TUPLE and any(key.endswith(".hf_token.weight") for key in tensors)
    if not is_possible or not forks.is_hq(sam := _untrained(name)):
        return None
    is_int8 = bool(int8_layers(tensors))
    try:
        (optimize(sam) if is_int8 else sam).load_state_dict(to_stock_names(tensors))
    except RuntimeError as error:
        reason = textwrap.shorten(str(error), 200)
        raise FreesamError(f"asked for as {name}, but it is another SAM-HQ model: {reason}") from error
    return sam if is_int8 else optimize(sam)


def _from_file(name: str, path: Path) -> Sam:
    if not is_converted(path):
        with prefixed(path):
            tensors = read_tensors(path)
            if (hq := _build_hq(name, tensors)) is not None:
                return hq
            refuse_relatives(tensors)
            size = encoder_size(to_stock_names(tensors))
        del tensors
        sizes.require_size(name, path, *size)  # before the slow conversion
    sam = load(path, device="cpu")
    family_of(sam).require_size(name, path, sam)
    return sam


@torch_defaults()
def _build(name: str, checkpoint: Source | None = None) -> Sam:
    """An int8 model on the CPU; without a checkpoint, an untrained fp32 one for `load_state_dict`."""
    sam = _untrained(name) if checkpoint is None else _from_file(name, locate(checkpoint, hub_ids()))
    if forks.is_hq(sam):
        return sam
    if checkpoint is None:
        sam = convert_sam(sam, precision="fp32", device=torch.device("cpu"))
    if forks.ENCODER_GIVES_TUPLE:
        ours = sam.image_encoder
        sam.image_encoder = ForkImageEncoder(ours, ours.blocks, ours.precision).eval()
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
