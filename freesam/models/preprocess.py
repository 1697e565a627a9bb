"""From a picture's pixels to the encoder's input."""

import warnings

import numpy as np
import torch
from torch import Tensor

from freesam import memory
from freesam.errors import FallbackWarning, FreesamError
from freesam.kernels import dispatch
from freesam.models.replaced import replaced_method
from freesam.stock import ResizeLongestSide, Sam


def prepare_image(sam: Sam, pixels: np.ndarray, *, swap: bool = False) -> tuple[Tensor, tuple[int, int]]:
    """H x W x 3 uint8 to the encoder's [1, 3, S, S], and the size that it has there without its padding.

    The values are stock's, bit for bit. The array may be overwritten as soon as this returns.
    swap: whether to reverse the order of the channels.
    """
    height, width = pixels.shape[:2]
    side = sam.image_encoder.img_size
    size = ResizeLongestSide.get_preprocess_shape(height, width, side)
    if 0 in size:
        raise FreesamError(f"an image of {width} x {height} pixels is too narrow for a {side}-pixel model")
    if swap:
        pixels = pixels[..., ::-1]
    kernels = dispatch.part("resize", sam.device)
    with memory.IMAGE:
        if _preprocesses_as_stock(sam):
            return kernels.encoder_input(pixels, size, sam.pixel_mean, sam.pixel_std, side), size
        warnings.warn("running the model's own preprocess, which is slower", FallbackWarning, stacklevel=2)
        return sam.preprocess(kernels.resize(pixels, size, sam.device)), size


def _preprocesses_as_stock(sam: Sam) -> bool:
    return not replaced_method(sam, "preprocess") and all(
        values.dtype == torch.float32 and values.shape == (3, 1, 1) and values.device == sam.device
        for values in (sam.pixel_mean, sam.pixel_std)
    )
