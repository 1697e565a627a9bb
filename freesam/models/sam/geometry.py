"""From an image to the encoder's input (resize the long side, then pad), and from logits back to its size."""

import warnings
from collections.abc import Sequence

import numpy as np
import torch
from segment_anything.modeling import Sam
from segment_anything.utils.transforms import ResizeLongestSide
from torch import Tensor

from freesam import memory
from freesam.errors import FallbackWarning, FreesamError
from freesam.kernels import dispatch
from freesam.kernels.mask_frame import Frame
from freesam.models.replaced import replaced_method
from freesam.models.sam.channels import channels_of, resize_channels


def frame_of(sam: Sam, size: Sequence[int]) -> Frame:
    (height, width), side = size, sam.image_encoder.img_size
    input_size = ResizeLongestSide.get_preprocess_shape(height, width, side)
    if 0 in input_size:
        raise FreesamError(f"an image of {width} x {height} pixels is too narrow for a {side}-pixel model")
    return Frame(side, input_size, (height, width))


def prepare_images(sam: Sam, images: Sequence[np.ndarray]) -> tuple[Tensor, list[Frame]]:
    """H x W x 3 uint8 RGB to the encoder's [B, 3, S, S], with segment-anything's values bit for bit.

    A model of C channels gets [B, C, S, S], from RGB if C is 1, and otherwise from H x W x C.
    """
    frames, device = [frame_of(sam, pixels.shape[:2]) for pixels in images], sam.device
    sizes, statistics = [frame.input_size for frame in frames], (sam.pixel_mean, sam.pixel_std)
    with memory.IMAGE:
        if (channels := channels_of(sam)) != 3:
            resized = (
                resize_channels(x, channels, size).to(device) for x, size in zip(images, sizes, strict=True)
            )
            return torch.cat(list(map(sam.preprocess, resized))), frames
        kernels = dispatch.backend(device)
        images = images if sam.image_format == "RGB" else [pixels[..., ::-1] for pixels in images]
        usual = all((x.dtype, x.shape, x.device) == (torch.float32, (3, 1, 1), device) for x in statistics)
        if usual and not replaced_method(sam, "preprocess"):
            return kernels.encoder_input(images, sizes, *statistics, frames[0].side), frames
        warnings.warn("running the model's own preprocess, which is slower", FallbackWarning, stacklevel=2)
        resized = (kernels.resize(x, size, device) for x, size in zip(images, sizes, strict=True))
        return torch.cat(list(map(sam.preprocess, resized))), frames


def full_size(
    sam: Sam, logits: Tensor, input_size: Sequence[int], size: Sequence[int], as_masks: bool
) -> Tensor:
    """Logits [B, M, h, w] as [B, M, H, W]. The sizes may be lists, arrays or tensors from a user's store."""
    (high, wide), (height, width) = map(int, input_size), map(int, size)
    frame = Frame(sam.image_encoder.img_size, (high, wide), (height, width))
    own, threshold = replaced_method(sam, "postprocess_masks"), sam.mask_threshold if as_masks else None
    if own:
        warnings.warn("running the model's own, slower postprocess_masks", FallbackWarning, stacklevel=2)
    with memory.PROMPTS:
        if own or logits.dtype != torch.float32:  # a decoder of another dtype has had its warning
            masks = sam.postprocess_masks(logits, frame.input_size, frame.size)
            return masks if threshold is None else masks > threshold
        masks = dispatch.backend(logits.device).enlarge(logits.flatten(0, 1), frame, threshold)
    return masks.view(*logits.shape[:2], *frame.size)
