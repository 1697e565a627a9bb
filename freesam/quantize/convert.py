"""A stock float Sam to ours, a block at a time."""

import torch
from segment_anything.modeling import Sam

from freesam.kernels import dispatch, reference
from freesam.models.sam import WEIGHT_DTYPES, FusedImageEncoder, FusedSam, fuse_block
from freesam.models.sam_ends import FusedNeck, FusedPatchEmbed
from freesam.quantize.calibrate import quantize_block
from freesam.quantize.picture import drawn_picture


@torch.inference_mode(False)
@torch.no_grad()
def convert_sam(sam: Sam, *, precision: str, device: torch.device) -> Sam:
    """Use up `sam` and give it back on `device`, which never holds more than one block in fp32."""
    stock, size = sam.image_encoder, sam.image_encoder.img_size
    patch_embed = FusedPatchEmbed(stock.patch_embed.proj)
    if precision == "int8":
        # Three quarters high, since most images come with padding.
        image = sam.preprocess(drawn_picture(size * 3 // 4, size).to(sam.device))[None]
        with dispatch.using(reference):
            tokens = patch_embed(image.float(), stock.pos_embed).to(device)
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
    encoder = FusedImageEncoder(size, patch_embed, stock.pos_embed, blocks, FusedNeck(*stock.neck), precision)
    return FusedSam(sam, encoder).to(device).eval()
