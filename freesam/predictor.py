"""`freesam.SamPredictor`: segment-anything's predictor, taking more kinds of input and checking them."""

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from freesam import stock
from freesam.errors import FreesamError
from freesam.io.images import ImageLike, as_array


class _PillowResize(stock.ResizeLongestSide):
    """The same pixels as stock's, which goes to Pillow by way of torchvision and has to import it."""

    def apply_image(self, image: np.ndarray) -> np.ndarray:
        height, width = self.get_preprocess_shape(*image.shape[:2], self.target_length)
        return np.array(Image.fromarray(image).resize((width, height), Image.Resampling.BILINEAR))


class SamPredictor(stock.SamPredictor):
    """Embeds an image once, then predicts masks for any number of prompts."""

    def __init__(self, sam_model: stock.Sam) -> None:
        super().__init__(sam_model)
        self.transform = _PillowResize(sam_model.image_encoder.img_size)

    def set_image(self, image: ImageLike, image_format: str = "RGB") -> None:
        """Compute the embedding that `predict` uses. If this fails, no image is set.

        image: an H x W x 3 uint8 array, a PIL image or a path. The last two are read as by `read_image`.
        image_format: the channel order of an array, `RGB` or `BGR`.
        """
        self.reset_image()
        if image_format not in ("RGB", "BGR"):
            raise FreesamError(f"image_format must be 'RGB' or 'BGR', not {image_format!r}")
        pixels = as_array(image)
        require_resizable(pixels, self.model.image_encoder.img_size)
        super().set_image(pixels, image_format if isinstance(image, np.ndarray) else "RGB")

    def predict(
        self,
        point_coords: ArrayLike | None = None,
        point_labels: ArrayLike | None = None,
        box: ArrayLike | None = None,
        mask_input: ArrayLike | None = None,
        multimask_output: bool = True,
        return_logits: bool = False,
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Predict one object's mask: C x H x W masks, C scores and C x 256 x 256 logits.

        point_coords: N x 2, X and Y in image pixels. They may lie outside the image.
        point_labels: N; 1 for the object, 0 for the background.
        box: X0, Y0, X1, Y1 in image pixels.
        mask_input: 1 x 256 x 256 logits from an earlier call.
        multimask_output: whether C is 3 (candidates for an ambiguous prompt) or 1.
        return_logits: whether the masks are float logits instead of bool.
        """
        if point_coords is not None:
            point_coords = _numbers("point_coords", point_coords)
            if point_coords.ndim != 2 or point_coords.shape[1] != 2:
                raise FreesamError(f"point_coords must have shape (N, 2), not {point_coords.shape}")
            if point_labels is None:
                raise FreesamError("point_coords needs point_labels: 1 for the object, 0 for the background")
            point_labels = _numbers("point_labels", point_labels)
            if point_labels.shape != point_coords.shape[:1]:
                wanted = point_coords.shape[:1]
                raise FreesamError(f"point_labels must have shape {wanted}, not {point_labels.shape}")
        if box is not None:
            box = _numbers("box", box)
            if box.size != 4:
                raise FreesamError(f"box must be X0, Y0, X1, Y1, not of shape {box.shape}; one box a call")
        if mask_input is not None:
            mask_input = _numbers("mask_input", mask_input)
            size = (1, *self.model.prompt_encoder.mask_input_size)
            if mask_input.shape != size:
                raise FreesamError(f"mask_input must have shape {size}, not {mask_input.shape}")
        return super().predict(point_coords, point_labels, box, mask_input, multimask_output, return_logits)


def require_resizable(image: np.ndarray, size: int) -> None:
    """Refuse an H x W x 3 image whose short side vanishes when its long side is scaled to `size`."""
    height, width = image.shape[:2]
    if min(height, width) * size / max(height, width) < 0.5:
        raise FreesamError(f"an image of {width} x {height} pixels is too narrow for a {size}-pixel model")


def _numbers(name: str, values: ArrayLike) -> np.ndarray:
    try:
        array = np.asarray(values).astype(np.float64)
    except (TypeError, ValueError) as error:
        raise FreesamError(f"{name} must be an array of numbers") from error
    if not np.isfinite(array).all():
        raise FreesamError(f"{name} holds NaN or infinity")
    return array
