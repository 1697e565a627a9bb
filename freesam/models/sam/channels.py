"""Images for a SAM whose first layer does not take three channels."""

import numpy as np
import torch
from PIL import Image
from segment_anything.modeling import Sam
from torch import Tensor

from freesam.errors import FreesamError
from freesam.io.images import as_array


def channels_of(sam: Sam) -> int:
    """The channels that both `preprocess` and the encoder take. 3 for a model that adapts RGB itself."""
    count = sam.pixel_mean.numel()
    if count == 3:
        return 3
    stem = getattr(getattr(sam.image_encoder, "patch_embed", None), "proj", None)
    return count if getattr(stem, "in_channels", None) == count else 3


def as_channels(image: np.ndarray) -> np.ndarray:
    """An H x W x C array as uint8, with no channel taken for alpha."""
    return np.dstack([as_array(image[..., index])[..., 0] for index in range(image.shape[2])])


def resize_channels(pixels: np.ndarray, channels: int, size: tuple[int, int]) -> Tensor:
    """H x W x C uint8 to [1, channels, *size]. For one channel, RGB becomes its luma."""
    if channels == 1:
        planes = [Image.fromarray(pixels).convert("L")]
    elif pixels.shape[2] == channels:  # one by one, or Pillow would weight the others by a fourth
        planes = [Image.fromarray(pixels[..., index]) for index in range(channels)]
    else:
        raise FreesamError(
            f"this model takes {channels} channels, and the image was read as RGB: "
            f"give SamPredictor.set_image an array of H x W x {channels}"
        )
    resized = [np.asarray(plane.resize(size[::-1], Image.Resampling.BILINEAR)) for plane in planes]
    return torch.from_numpy(np.stack(resized))[None]
