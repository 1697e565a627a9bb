"""From an image to the encoder's input."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from freesam.kernels.transfer import to_device


def resize(pixels: np.ndarray, size: tuple[int, int], device: torch.device, cubic: bool = False) -> Tensor:
    """H x W x 3 uint8 of any strides to uint8 [1, 3, *size], by Pillow's bilinear or bicubic filter."""
    image = Image.fromarray(pixels).resize(
        size[::-1], Image.Resampling.BICUBIC if cubic else Image.Resampling.BILINEAR
    )
    return torch.from_numpy(np.array(image)).to(device).permute(2, 0, 1)[None]


def encoder_input(
    images: Sequence[np.ndarray],
    sizes: Sequence[tuple[int, int]],
    mean: Tensor,
    std: Tensor,
    side: int,
    cubic: bool = False,
) -> Tensor:
    """`resize` of each, normalised by fp32 [3, 1, 1] statistics and padded with zeros: [B, 3, side, side]."""
    out = mean.new_zeros((len(images), 3, side, side))
    for square, pixels, size in zip(out, images, sizes, strict=True):
        square[:, : size[0], : size[1]] = (resize(pixels, size, mean.device, cubic)[0] - mean) / std
    return out


def stretch(pixels: np.ndarray, mean: Tensor, std: Tensor, side: int) -> Tensor:
    """H x W x 3 of any strides to [1, 3, side, side], by torch's antialiased bilinear filter, which does not
    round to bytes. The result is normalised by fp32 [3, 1, 1] statistics, in the pixels' units."""
    image = to_device(pixels, mean.device).permute(2, 0, 1)[None].float()
    square = F.interpolate(image, (side, side), mode="bilinear", antialias=True)
    return ((square - mean) / std).contiguous()
