"""Converting SAM 2's float encoder to another precision."""

import torch
from torch import Tensor

from freesam.kernels import dispatch
from freesam.kernels.backend import REFERENCE
from freesam.models.family import Progress
from freesam.models.sam2.hiera import HieraEncoder
from freesam.quantize.calibrate import convert_blocks
from freesam.torch_state import torch_defaults


@torch_defaults()
def convert_encoder(
    encoder: HieraEncoder,
    images: Tensor | None,
    *,
    precision: str,
    device: torch.device,
    compensate: bool = False,
    progress: Progress | None = None,
) -> HieraEncoder:
    """Convert a CPU's fp32 encoder onto `device`, in place. int8 needs `images`, normalised [B, 3, S, S]."""

    def tokens() -> Tensor:
        assert images is not None
        with dispatch.using(REFERENCE):
            return torch.cat([encoder.trunk.embed(image.float().cpu()) for image in images.split(1)])

    blocks, floats = encoder.trunk.blocks, set(encoder.early_layers())
    for done, _ in enumerate(convert_blocks(blocks, tokens, precision, device, compensate, floats), 1):
        if progress is not None:
            progress(done, len(blocks))
    encoder.trunk.cache.clear()
    encoder.precision = precision
    return encoder.to(device).eval()
