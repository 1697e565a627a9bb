"""`sam_model_registry` and `build_sam*`: segment-anything's ways to build a model, giving freesam's."""

import textwrap
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from freesam import stock
from freesam.checkpoints.converted import is_converted
from freesam.checkpoints.read import read_encoder_size
from freesam.checkpoints.sources import Source, locate
from freesam.checkpoints.tensors import read_tensors
from freesam.errors import FreesamError
from freesam.loader import load
from freesam.models import forks
from freesam.models.vit.fork_encoder import ForkImageEncoder
from freesam.quantize.convert import convert_sam
from freesam.stock import Sam
from freesam.torch_state import torch_defaults

_SIZES = {"vit_b": (768, 12), "vit_l": (1024, 24), "vit_h": (1280, 32)}  # width and blocks
_HEADS = {"vit_b": 12, "vit_l": 16, "vit_h": 16}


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


def _released_architecture(name: str) -> Sam:
    width, depth = _SIZES[name]
    encoder = stock.ImageEncoderViT(
        embed_dim=width,
        depth=depth,
        num_heads=_HEADS[name],
        norm_layer=partial(torch.nn.LayerNorm, eps=1e-6),
        use_rel_pos=True,
        window_size=14,
        global_attn_indexes=tuple(range(depth // 4 - 1, depth, depth // 4)),
    )
    transformer = stock.TwoWayTransformer(depth=2, embedding_dim=256, num_heads=8, mlp_dim=2048)
    prompts = stock.PromptEncoder(256, (64, 64), (1024, 1024), mask_in_chans=16)
    return Sam(encoder, prompts, stock.MaskDecoder(transformer_dim=256, transformer=transformer))


def _untrained(name: str) -> Sam:
    """The float model that the installed segment-anything builds, which in SAM-HQ has the HQ decoder."""
    try:
        sam = stock.sam_model_registry[name]()
    except TypeError:  # MedSAM's builders insist on a checkpoint
        sam = _released_architecture(name)
    return stock.with_fp32_pixel_statistics(sam).float().eval()


def _build_hq(name: str, path: Path) -> Sam | None:
    """SAM-HQ with int8 blocks, if that is what the file holds and what the installed fork builds."""
    try:
        tensors = read_tensors(path)
    except FreesamError as error:
        raise FreesamError(f"{path}: {error}") from error
    if "mask_decoder.hf_token.weight" not in tensors or not forks.is_hq(sam := _untrained(name)):
        return None
    try:
        sam.load_state_dict(tensors)
    except RuntimeError as error:
        reason = textwrap.shorten(str(error), 200)
        raise FreesamError(f"{path}: asked for as {name}, but it is another SAM-HQ: {reason}") from error
    from freesam.optimization import optimize  # it imports torch's compiler, which other models do without

    return optimize(sam)


@torch_defaults()
def _build(name: str, checkpoint: Source | None = None) -> Sam:
    """An int8 model on the CPU; without a checkpoint, an untrained fp32 one for `load_state_dict`."""
    if checkpoint is None:
        sam = _untrained(name)
        if forks.is_hq(sam):
            return sam
        sam = convert_sam(sam, precision="fp32", device=torch.device("cpu"))
    else:
        path = locate(checkpoint)
        if not is_converted(path):
            if forks.ENCODER_GIVES_TUPLE and (hq := _build_hq(name, path)) is not None:
                return hq
            _require_size(name, path, *read_encoder_size(path))  # before the slow conversion
        sam = load(path, device="cpu")
        require_size(name, path, sam)
    if forks.ENCODER_GIVES_TUPLE:
        sam.image_encoder.__class__ = ForkImageEncoder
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
