"""Converting a stock float Sam to ours, one block at a time."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from segment_anything.modeling import ImageEncoderViT, Sam
from torch import Tensor

from freesam.kernels import dispatch
from freesam.kernels.backend import REFERENCE
from freesam.models.blocks.read import read_block
from freesam.models.family import Progress
from freesam.models.sam.architecture import pixel_statistics
from freesam.models.sam.channels import channels_of
from freesam.models.sam.geometry import prepare_images
from freesam.models.sam.modules import FusedImageEncoder, FusedSam
from freesam.quantize.calibrate import convert_blocks
from freesam.quantize.synthetic import synthetic_image
from freesam.torch_state import torch_defaults


def calibration_image(size: int) -> Tensor:
    """The calibration image, not yet normalised. Three quarters high, because most images are padded."""
    return synthetic_image(size * 3 // 4, size)


def _calibration_batch(model: Sam, images: Sequence[np.ndarray] | None) -> Tensor:
    if images:
        return prepare_images(model, images)[0]
    size, channels = model.image_encoder.img_size, channels_of(model)
    pixels = calibration_image(size)
    if channels == 3:
        return model.preprocess(pixels.to(model.device))[None]
    # Whatever its own statistics, a model is trained on channels of about zero mean and unit variance.
    mean, deviation = pixel_statistics(3).values()
    normalised = ((pixels - mean) / deviation)[torch.arange(channels) % 3]
    return F.pad(normalised, (0, 0, 0, size - pixels.shape[1]))[None].to(model.device)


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
    """Convert `stock` onto `device`, consuming it. Only int8 needs `images`, normalised [B, C, S, S]."""
    encoder, count = FusedImageEncoder(stock, [], precision), len(stock.blocks)

    def tokens() -> Tensor:
        assert images is not None
        with dispatch.using(REFERENCE):
            return torch.cat([encoder.patch_embed(one.float(), encoder.pos_embed) for one in images.split(1)])

    blocks = (read_block(stock.blocks.pop(0)) for _ in range(count))
    for block in convert_blocks(blocks, tokens, precision, device, compensate):
        encoder.blocks.append(block)
        if progress is not None:
            progress(len(encoder.blocks), count)
    encoder.patch_embed.cache.clear()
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
    encoder = convert_encoder(
        model.image_encoder,
        _calibration_batch(model, images) if precision == "int8" else None,
        precision=precision,
        device=device,
        compensate=bool(images),
        progress=progress,
    )
    return FusedSam(model, encoder).to(device).eval()
