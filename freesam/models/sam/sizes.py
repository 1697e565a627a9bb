"""The three released sizes."""

from freesam.errors import FreesamError
from freesam.models.sam.architecture import Architecture, Block, Decoder

_SIZES = {"vit_b": (768, 12, 12), "vit_l": (1024, 24, 16), "vit_h": (1280, 32, 16)}  # width, blocks, heads


def released(name: str) -> Architecture:
    width, depth, heads = _SIZES[name]
    windows = [14 if (index + 1) % (depth // 4) else 0 for index in range(depth)]
    blocks = [Block.usual(heads, width // heads, 4 * width, window) for window in windows]
    return Architecture(
        "sam", 1024, 3, "RGB", 16, width, blocks, 256, 16, Decoder(2, 8, 2048, 2, 3, 3, 256), 0.0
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
