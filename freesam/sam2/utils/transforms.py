"""The names of `sam2.utils.transforms`."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from freesam.errors import FreesamError
from freesam.io.images import ImageLike, as_array
from freesam.kernels.backend import REFERENCE
from freesam.models.sam.architecture import pixel_statistics
from freesam.segmentation.regions import filled

__all__ = ["SAM2Transforms"]


def pixels_of(image: ImageLike) -> np.ndarray:
    """As `as_array`, except where Meta's differs: floats are not rounded, nor a PIL image turned upright."""
    if isinstance(image, Image.Image) and image.mode in ("L", "RGB", "RGBA"):
        image = np.asarray(image)
    pixels = as_array(image)
    if isinstance(image, np.ndarray) and image.dtype.kind == "f" and image.shape == pixels.shape:
        return image.astype(np.float32) * 255
    return pixels


class SAM2Transforms:
    """Images and coordinates into the model's square, and logits out of it, in plain torch."""

    def __init__(
        self,
        resolution: int,
        mask_threshold: float,
        max_hole_area: float = 0.0,
        max_sprinkle_area: float = 0.0,
    ) -> None:
        self.resolution, self.mask_threshold = resolution, mask_threshold
        self.max_hole_area, self.max_sprinkle_area = max_hole_area, max_sprinkle_area

    def __call__(self, x: ImageLike) -> Tensor:
        """Normalised [3, S, S] on the CPU."""
        mean, deviation = pixel_statistics(3).values()
        return REFERENCE.stretch(pixels_of(x), mean, deviation, self.resolution)[0]

    def forward_batch(self, img_list: Sequence[ImageLike]) -> Tensor:
        return torch.stack([self(image) for image in img_list])

    def transform_coords(
        self, coords: Tensor, normalize: bool = False, orig_hw: Sequence[int] | None = None
    ) -> Tensor:
        """X and Y [..., 2] in the square's pixels: from the image's if `normalize`, else from 0 to 1."""
        if normalize:
            if orig_hw is None:
                raise FreesamError("normalize=True needs orig_hw, the image's height and width")
            sides = [int(side) for side in orig_hw]
            coords = coords / torch.tensor(sides[::-1], device=coords.device)
        return coords * self.resolution

    def transform_boxes(
        self, boxes: Tensor, normalize: bool = False, orig_hw: Sequence[int] | None = None
    ) -> Tensor:
        """As `transform_coords`, from [B, 4] to [B, 2, 2]."""
        return self.transform_coords(boxes.reshape(-1, 2, 2), normalize, orig_hw)

    def postprocess_masks(self, masks: Tensor, orig_hw: Sequence[int]) -> Tensor:
        """Logits [B, M, h, w] to [B, M, H, W], without small holes and specks. Gradients pass through."""
        return F.interpolate(self._filled(masks.float()), tuple(orig_hw), mode="bilinear")

    def _filled(self, logits: Tensor) -> Tensor:
        return filled(logits, self.mask_threshold, self.max_hole_area, self.max_sprinkle_area)
