"""From a picture's pixels to the encoder's input."""

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from freesam.stock import ResizeLongestSide, Sam


def prepare_image(sam: Sam, pixels: np.ndarray, *, swap: bool = False) -> tuple[Tensor, tuple[int, int]]:
    """H x W x 3 uint8 to the encoder's [1, 3, S, S], and the size that it has there without its padding.

    swap: whether to reverse the order of the channels.
    """
    size = ResizeLongestSide.get_preprocess_shape(*pixels.shape[:2], sam.image_encoder.img_size)
    picture = Image.fromarray(pixels[..., ::-1] if swap else pixels)
    resized = torch.from_numpy(np.array(picture.resize(size[::-1], Image.Resampling.BILINEAR)))
    return sam.preprocess(resized.to(sam.device).permute(2, 0, 1)[None]), size
