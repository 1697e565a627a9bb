"""Converting a stock float Sam to ours, one block at a time."""

from collections.abc import Sequence

import numpy as np
import torch
from segment_anything.modeling import ImageEncoderViT, Sam
from segment_anything.utils.transforms import ResizeLongestSide
from torch import Tensor

from freesam.kernels import dispatch
from freesam.kernels.backend import REFERENCE
from freesam.layers.linear import cast_linears
from freesam.models.blocks.read import read_block
from freesam.models.family import Progress
from freesam.models.sam.modules import FusedImageEncoder, FusedSam
from freesam.quantize.calibrate import quantize_block
from freesam.quantize.synthetic import synthetic_image
from freesam.torch_state import torch_defaults


def calibration_image(size: int) -> Tensor:
    """The calibration image, not yet normalised. Three quarters high, because most images are padded."""
    return synthetic_image(size * 3 // 4, size)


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
    """Convert `stock` onto `device`, consuming it. Only int8 needs `images`, normalised [B, 3, S, S]."""
    encoder, count = FusedImageEncoder(stock, [], precision), len(stock.blocks)
    if precision == "int8":
        assert images is not None
        with dispatch.using(REFERENCE):
            tokens = torch.cat(
                [encoder.patch_embed(one.float(), encoder.pos_embed) for one in images.split(1)]
            )
        encoder.patch_embed.cache.clear()
    for done in range(1, count + 1):
        block = read_block(stock.blocks.pop(0))
        if precision == "int8":
            tokens = quantize_block(block.to(device), tokens.to(device), compensate=compensate)
        else:
            cast_linears(block, precision)
        # Weights allocated between the calibration's temporaries would fragment memory permanently.
        encoder.blocks.append(block.cpu())
        if progress is not None:
            progress(done, count)
    if precision == "int8" and device.type == "cuda":
        del tokens
        torch.cuda.empty_cache()
    return encoder.to(device)


@torch_defaults()
def convert_sam(
    model: Sam,
    *,
    precision: str,
    device: torch.device,
    images: Sequence[np.ndarray] | None = None,
    progress: Progress | None = None,
) -> Sam:
    """Convert `model` onto `device`, consuming it. The device never holds more than one fp32 block.

    With `images`, each H x W x 3 uint8 RGB, int8 calibrates on them and compensates its rounding errors.
    """
    size, batch = model.image_encoder.img_size, None
    if precision == "int8":
        resize = ResizeLongestSide(size).apply_image
        resized = [torch.from_numpy(resize(image)).permute(2, 0, 1) for image in images or ()]
        batch = torch.stack(
            [model.preprocess(one.to(model.device)) for one in resized or [calibration_image(size)]]
        )
    encoder = convert_encoder(
        model.image_encoder,
        batch,
        precision=precision,
        device=device,
        compensate=bool(images),
        progress=progress,
    )
    return FusedSam(model, encoder).to(device).eval()
