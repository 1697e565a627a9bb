"""A backbone's calibration images, and the tokens that it computes from them."""

import contextlib
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from freesam.errors import FreesamError, first_line
from freesam.models.sam.convert import calibration_image
from freesam.optimization.backbones import Backbone
from freesam.quantize.synthetic import synthetic_image


class _Reached(Exception):
    """Ends a forward pass at the first block."""


def calibration_batch(backbone: Backbone) -> Tensor:
    """The built-in calibration image, preprocessed for the backbone: fp32 [B, channels, H, W]."""
    channels, high, wide = backbone.image_shape()
    if backbone.pads_images and high == wide:
        pixels = calibration_image(high)[None]
    elif backbone.is_hiera or high * wide > 384**2:
        pixels = synthetic_image(high, wide)[None]
    else:
        # Its four quarters: one small image has too few tokens for steady statistics.
        quarters = synthetic_image(2 * high, 2 * wide).unflatten(2, (2, wide)).unflatten(1, (2, high))
        pixels = quarters.permute(1, 3, 0, 2, 4).flatten(0, 1)
    mean, deviation = (
        torch.tensor(values, dtype=torch.float32, device="cpu")[:, None, None]
        for values in backbone.normalisation()
    )
    index = torch.arange(channels, device="cpu")
    images = (pixels[:, index % 3] / 255 - mean[index % len(mean)]) / deviation[index % len(deviation)]
    return F.pad(images, (0, 0, 0, high - images.shape[2]))


def first_tokens(backbone: Backbone, images: Tensor) -> Tensor:
    """What the backbone's own embedding hands to its first block, in fp32."""
    seen = []

    def stop(block: nn.Module, args: tuple[Any, ...], options: dict[str, Any]) -> None:
        seen.append(args[0] if args else next(iter(options.values())))
        raise _Reached

    weight = next(backbone.module.parameters())
    hook = backbone.blocks[0].register_forward_pre_hook(stop, with_kwargs=True, prepend=True)
    try:
        with contextlib.suppress(_Reached):
            backbone.module.forward(images.to(weight.device, weight.dtype))
    except (AssertionError, RuntimeError, TypeError, ValueError) as error:
        raise FreesamError(
            f"{type(backbone.module).__name__} does not take calibration images of {list(images.shape)} "
            f"({first_line(error)}): pass ones that it takes as `calibration`"
        ) from error
    finally:
        hook.remove()
    if not seen:
        raise FreesamError(f"{type(backbone.module).__name__} did not call its first block")
    return seen[0].float()
