"""A stock float Sam to ours, a block at a time."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from freesam.kernels import dispatch, reference
from freesam.models.sam import WEIGHT_DTYPES, FusedImageEncoder, FusedSam, fuse_block
from freesam.models.sam_ends import FusedNeck, FusedPatchEmbed
from freesam.quantize.calibrate import quantize_block
from freesam.quantize.picture import drawn_picture
from freesam.stock import ImageEncoderViT, ResizeLongestSide, Sam
from freesam.torch_state import torch_defaults

Progress = Callable[[int, int], None]
"""Is told how many blocks are done, and of how many."""


def sam_picture(size: int) -> Tensor:
    """The calibration image before normalising. Three quarters high, since most images come with padding."""
    return drawn_picture(size * 3 // 4, size)


@torch_defaults()
def convert_encoder(
    stock: ImageEncoderViT,
    images: Tensor | None,
    *,
    precision: str,
    device: torch.device,
    compensate: bool = False,
    progress: Progress | None = None,
) -> FusedImageEncoder:
    """Use up `stock` and give it back on `device`. Only int8 needs `images`, normalised [B, 3, S, S]."""
    patch_embed = FusedPatchEmbed(stock.patch_embed.proj)
    if precision == "int8":
        assert images is not None
        with dispatch.using(reference):
            tokens = torch.cat([patch_embed(one.float(), stock.pos_embed) for one in images.split(1)]).to(
                device
            )
    blocks = []
    while stock.blocks:
        block = fuse_block(
            stock.blocks.pop(0), torch.float32 if precision == "int8" else WEIGHT_DTYPES[precision]
        )
        if precision == "int8":
            tokens = quantize_block(block.to(device), tokens, compensate=compensate)
        # Weights allocated between the calibration's temporaries would pin their memory for good.
        blocks.append(block.cpu())
        if progress is not None:
            progress(len(blocks), len(blocks) + len(stock.blocks))
    if precision == "int8" and device.type == "cuda":
        del tokens
        torch.cuda.empty_cache()
    patch_embed.cache.clear()
    neck = FusedNeck(*stock.neck)
    return FusedImageEncoder(stock.img_size, patch_embed, stock.pos_embed, blocks, neck, precision).to(device)


@torch_defaults()
def convert_sam(
    sam: Sam,
    *,
    precision: str,
    device: torch.device,
    images: Sequence[np.ndarray] | None = None,
    progress: Progress | None = None,
) -> Sam:
    """Use up `sam` and give it back on `device`, which never holds more than one block in fp32.

    With `images`, each H x W x 3 uint8 RGB, int8 calibrates on them and compensates its rounding errors.
    """
    size, batch = sam.image_encoder.img_size, None
    if precision == "int8":
        resize = ResizeLongestSide(size).apply_image
        pictures = [torch.from_numpy(resize(image)).permute(2, 0, 1) for image in images or ()]
        batch = torch.stack([sam.preprocess(one.to(sam.device)) for one in pictures or [sam_picture(size)]])
    encoder = convert_encoder(
        sam.image_encoder,
        batch,
        precision=precision,
        device=device,
        compensate=bool(images),
        progress=progress,
    )
    return FusedSam(sam, encoder).to(device).eval()
