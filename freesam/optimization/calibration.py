"""A backbone's calibration images, and the tokens that it computes from them."""

import contextlib
import inspect
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from freesam.errors import FreesamError, first_line
from freesam.models.sam.convert import calibration_image
from freesam.optimization.backbones import Backbone
from freesam.optimization.positions import positions_among
from freesam.quantize.synthetic import synthetic_image


class _Reached(Exception):
    """Ends a forward pass at the first block."""


def calibration_batch(backbone: Backbone) -> Tensor:
    """The built-in calibration image, preprocessed for the backbone: fp32 [B, channels, H, W]."""
    _, high, wide = backbone.image_shape()
    if backbone.pads_images and high == wide:
        pixels = calibration_image(high)[None]
    elif backbone.is_hiera or high * wide > 384**2:
        pixels = synthetic_image(high, wide)[None]
    else:
        # Its four quarters: one small image has too few tokens for steady statistics.
        quarters = synthetic_image(2 * high, 2 * wide).unflatten(2, (2, wide)).unflatten(1, (2, high))
        pixels = quarters.permute(1, 3, 0, 2, 4).flatten(0, 1)
    images = backbone.normalised(pixels)
    return F.pad(images, (0, 0, 0, high - images.shape[2]))


def first_tokens(backbone: Backbone, images: Tensor) -> tuple[Tensor, dict[str, Any]]:
    """What the backbone hands to its first block: fp32 tokens, and `positions_among` the other arguments."""
    seen = []

    def stop(block: nn.Module, args: tuple[Any, ...], options: dict[str, Any]) -> None:
        named = dict(zip(inspect.signature(block.forward).parameters, args, strict=False)) | options
        seen.append((next(iter(named.values())).float(), positions_among(named)))
        raise _Reached

    hook = backbone.blocks[0].register_forward_pre_hook(stop, with_kwargs=True, prepend=True)
    try:
        with contextlib.suppress(_Reached):
            backbone.module.forward(*backbone.inputs_for(images))
    except (AssertionError, RuntimeError, TypeError, ValueError) as error:
        raise FreesamError(
            f"{type(backbone.module).__name__} does not take calibration images of {list(images.shape)} "
            f"({first_line(error)}): pass ones that it takes as `calibration`"
        ) from error
    finally:
        hook.remove()
    if not seen:
        raise FreesamError(f"{type(backbone.module).__name__} did not call its first block")
    return seen[0]
