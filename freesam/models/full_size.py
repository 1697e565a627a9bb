"""From low-resolution logits to masks of the picture's size."""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from freesam import memory
from freesam.errors import FallbackWarning
from freesam.kernels import dispatch
from freesam.kernels.mask_frame import Frame
from freesam.models.replaced import replaced_method
from freesam.stock import Sam


def frame_of(sam: Sam, input_size: Sequence[int], size: Sequence[int]) -> Frame:
    """The sizes may be lists, arrays or tensors, as they come back from a user's own store."""
    (high, wide), (height, width) = map(int, input_size), map(int, size)
    return Frame(sam.image_encoder.img_size, (high, wide), (height, width))


def full_size(sam: Sam, logits: Tensor, frame: Frame, threshold: float | None) -> Tensor:
    """Logits [B, M, h, w] as bool masks [B, M, H, W], or without a threshold as logits."""
    own = replaced_method(sam, "postprocess_masks")
    if own:
        warnings.warn("running the model's own, slower postprocess_masks", FallbackWarning, stacklevel=2)
    with memory.PROMPTS:
        if own or logits.dtype != torch.float32:  # a decoder of another dtype has had its warning
            masks = sam.postprocess_masks(logits, frame.input_size, frame.size)
            return masks if threshold is None else masks > threshold
        masks = dispatch.part("masks", logits.device).enlarge(logits.flatten(0, 1), frame, threshold)
    return masks.view(*logits.shape[:2], *frame.size)
