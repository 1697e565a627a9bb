"""A stock float Sam to ours, a block at a time."""

import torch
from segment_anything.modeling import ImageEncoderViT, Sam
from torch import Tensor

from freesam.kernels import dispatch, reference
from freesam.models.sam import WEIGHT_DTYPES, FusedImageEncoder, FusedSam, fuse_block
from freesam.models.sam_ends import FusedNeck, FusedPatchEmbed
from freesam.quantize.calibrate import quantize_block
from freesam.quantize.picture import drawn_picture


def sam_picture(size: int) -> Tensor:
    """The calibration image before normalising. Three quarters high, since most images come with padding."""
    return drawn_picture(size * 3 // 4, size)


@torch.inference_mode(False)
@torch.no_grad()
def convert_encoder(
    stock: ImageEncoderViT, images: Tensor | None, *, precision: str, device: torch.device
) -> FusedImageEncoder:
    """Use up `stock` and give it back on `device`. Only int8 needs `images`, normalised [B, 3, S, S]."""
    patch_embed = FusedPatchEmbed(stock.patch_embed.proj)
    if precision == "int8":
        assert images is not None
        with dispatch.using(reference):
            tokens = patch_embed(images.float(), stock.pos_embed).to(device)
    blocks = []
    while stock.blocks:
        block = fuse_block(
            stock.blocks.pop(0), torch.float32 if precision == "int8" else WEIGHT_DTYPES[precision]
        )
        if precision == "int8":
            tokens = quantize_block(block.to(device), tokens)
        # Weights allocated between the calibration's temporaries would pin their memory for good.
        blocks.append(block.cpu())
    if precision == "int8" and device.type == "cuda":
        del tokens
        torch.cuda.empty_cache()
    patch_embed.cache.clear()
    neck = FusedNeck(*stock.neck)
    return FusedImageEncoder(stock.img_size, patch_embed, stock.pos_embed, blocks, neck, precision).to(device)


@torch.inference_mode(False)
@torch.no_grad()
def convert_sam(sam: Sam, *, precision: str, device: torch.device) -> Sam:
    """Use up `sam` and give it back on `device`, which never holds more than one block in fp32."""
    images = None
    if precision == "int8":
        images = sam.preprocess(sam_picture(sam.image_encoder.img_size).to(sam.device))[None]
    encoder = convert_encoder(sam.image_encoder, images, precision=precision, device=device)
    return FusedSam(sam, encoder).to(device).eval()
