"""The three released sizes."""

from freesam.errors import FreesamError
from freesam.models.sam.architecture import Architecture, Block, Decoder

_SIZES = {"vit_b": (768, 12, 12), "vit_l": (1024, 24, 16), "vit_h": (1280, 32, 16)}  # width, blocks, heads


def released(name: str) -> Architecture:
    width, depth, heads = _SIZES[name]
    windows = [14 if (index + 1) % (depth // 4) else 0 for index in range(depth)]
    blocks = [Block.usual(heads, width // heads, 4 * width, window) for window in windows]
    return Architecture(
        family="sam",
        image_size=1024,
        image_channels=3,
        image_format="RGB",
        patch_size=16,
        width=width,
        blocks=blocks,
        embedding_channels=256,
        mask_input_channels=16,
        decoder=Decoder(
            depth=2,
            heads=8,
            mlp_width=2048,
            downsample_rate=2,
            multimask_outputs=3,
            iou_head_depth=3,
            iou_head_width=256,
        ),
        mask_threshold=0.0,
    )


def require_size(name: str, source: object, width: int, depth: int) -> None:
    """Reject an encoder that is not of the size `name`."""
    # Pruning narrows an encoder and keeps its blocks: SlimSAM is a vit_b.
    found = next((key for key, size in _SIZES.items() if width <= size[0] and depth == size[1]), None)
    if found is None:
        raise FreesamError(
            f"{source}: asked for as {name}, but its encoder has {depth} blocks of width {width}: "
            "use freesam.load, which takes any size"
        )
    if found != name:
        raise FreesamError(
            f"{source}: asked for as {name}, but it is a ViT-{found[-1].upper()} checkpoint: "
            f"use sam_model_registry[{found!r}] or freesam.load"
        )
