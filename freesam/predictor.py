"""`freesam.SamPredictor`: segment-anything's predictor on our kernels, for more models and kinds of input."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import segment_anything
import torch
from numpy.typing import ArrayLike
from segment_anything.utils.transforms import ResizeLongestSide
from torch import Tensor

from freesam import memory
from freesam.errors import FallbackWarning, FreesamError
from freesam.io.images import ImageLike, as_array
from freesam.kernels.transfer import Download, to_numpy
from freesam.models.decoder.prompts import Prompts, as_numbers, batch_of, require_one_batch
from freesam.models.family import Family, Model, families
from freesam.models.replaced import replaced_method, replaced_resize
from freesam.models.sam import forks
from freesam.models.sam.channels import as_channels, channels_of
from freesam.models.sam.decoding import decode
from freesam.models.sam.family import SamFamily
from freesam.models.sam.geometry import full_size
from freesam.models.sam.segmenter import SamSegmenter
from freesam.models.segmenter import Embedding, Segmenter
from freesam.segmentation.prompted import enlarged

_PillowResize = ResizeLongestSide  # its name in pickles from version 0.1.0


class _FamilyResize(ResizeLongestSide):
    """Resizes images and coordinates to the size that another family's model does."""

    def __init__(self, segmenter: Segmenter) -> None:
        super().__init__(segmenter.frame((1, 1)).side)
        self._segmenter = segmenter

    def get_preprocess_shape(self, oldh: int, oldw: int, long_side_length: int) -> tuple[int, int]:
        return self._segmenter.frame((oldh, oldw)).input_size


class SamPredictor(segment_anything.SamPredictor):
    """Embeds an image once, then predicts masks for any number of prompts."""

    original_size: Any
    interm_features: Any = None  # the levels after `features`: SAM-HQ's, or SAM 2's two finer ones
    _family: Family | None = None  # None for SAM 1 and its forks

    def __init__(self, sam_model: Model) -> None:
        family = next((family for family in families() if family.owns(sam_model)), None)
        if family is None or isinstance(family, SamFamily):
            super().__init__(sam_model)
            return
        self.model, self._family = sam_model, family
        self.transform = _FamilyResize(self._segmenter)
        self.reset_image()

    @property
    def _segmenter(self) -> Segmenter:
        return self._family.segmenter(self.model) if self._family else SamSegmenter(self.model)

    @property
    def device(self) -> torch.device:
        return self._segmenter.device

    def set_image(self, image: ImageLike, image_format: str = "RGB") -> None:
        """Compute the embedding that `predict` uses. If this fails, no image is set.

        image: an array, a PIL image or a path. The last two are read as by `read_image`. An array is
            H x W, or H x W x 1, 3 or 4 channels, of uint8 or of floats from 0 to 1. For a model of
            2 channels, or of 4 or more, it has those channels, and none is alpha.
        image_format: the order of an array's colours, `RGB` or `BGR`. Alpha is last in both.
        """
        self.reset_image()
        if image_format not in ("RGB", "BGR"):
            raise FreesamError(f"image_format must be 'RGB' or 'BGR', not {image_format!r}")
        pixels = self._pixels(image)
        order = image_format if isinstance(image, np.ndarray) else "RGB"
        if order == "BGR" and pixels.shape[2] != 3:
            raise FreesamError(
                f"BGR is an order of 3 channels: give the model's {pixels.shape[2]} in its order"
            )
        side = self._segmenter.frame(pixels.shape[:2]).side  # refuses an image that is too narrow
        if method := replaced_method(self, "set_torch_image") or replaced_resize(self, side):
            warnings.warn(f"{method} is replaced, so the image takes a slower path", FallbackWarning, 2)
            with memory.MODEL:
                super().set_image(pixels, order)
            return
        self._embed(pixels if order == "RGB" else pixels[..., ::-1])

    @torch.no_grad()
    def set_torch_image(self, transformed_image: Tensor, original_image_size: tuple[int, ...]) -> None:
        """Embed an image [1, 3, H, W] of values from 0 to 255, which `transform` has resized."""
        # A fork's own method would expect a tuple from the encoder of `load`'s models too.
        if not self._family and not forks.ENCODER_GIVES_TUPLE:
            super().set_torch_image(transformed_image, original_image_size)
            return
        shape, side = list(transformed_image.shape), self._segmenter.frame((1, 1)).side
        if len(shape) != 4 or shape[1] != 3 or max(shape[2:]) != side:
            raise FreesamError(f"the image must be B x 3 x H x W with a long side of {side}, not {shape}")
        self.reset_image()
        if not self._family:
            self.features, self.interm_features = forks.embed(
                self.model, self.model.preprocess(transformed_image)
            )
        elif shape[0] == 1:
            self._embed(
                transformed_image[0].permute(1, 2, 0).float().round().clamp(0, 255).byte().cpu().numpy()
            )
        else:
            raise FreesamError(f"this model takes one image at a time, not {shape[0]}")
        self.original_size, self.input_size, self.is_image_set = (
            original_image_size,
            (shape[2], shape[3]),
            True,
        )

    def predict(
        self,
        point_coords: ArrayLike | None = None,
        point_labels: ArrayLike | None = None,
        box: ArrayLike | None = None,
        mask_input: ArrayLike | None = None,
        multimask_output: bool = True,
        return_logits: bool = False,
        hq_token_only: bool = False,
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Predict one object's mask: C x H x W masks, C scores and C x 256 x 256 logits.

        point_coords: N x 2, X and Y in image pixels. They may lie outside the image.
        point_labels: N; 1 for the object, 0 for the background.
        box: X0, Y0, X1, Y1 in image pixels. B x 4, for any B but 1, stands for B objects: the results then
            have a first axis of B, and so must the other prompts.
        mask_input: 1 x 256 x 256 logits from an earlier call.
        multimask_output: whether to give the candidates for an ambiguous prompt, or one mask. C is then the
            decoder's `num_multimask_outputs`, which is 3 in the released models.
        return_logits: whether the masks are float logits instead of bool.
        hq_token_only: as in SAM-HQ. Other decoders ignore it.
        """
        self._require_image()
        prompts, many = self._read_prompts(point_coords, point_labels, box, mask_input)
        if replaced_method(self, "predict_torch"):
            # A replacement may count on tensors that are on the device, and may not know of SAM-HQ.
            hq: dict[str, Any] = {"hq_token_only": True} if hq_token_only else {}
            prompts = Prompts(*(None if part is None else part.to(self.device) for part in prompts))
            results = self.predict_torch(*prompts, multimask_output, return_logits=return_logits, **hq)
            masks, scores, logits = to_numpy(*results)
        else:
            download = partial(Download, sleeps=False)
            started = self._masks(prompts, multimask_output, return_logits, hq_token_only, download)
            masks, scores, logits = started.wait()
        return (masks, scores, logits) if many else (masks[0], scores[0], logits[0])

    def predict_torch(
        self,
        point_coords: Tensor | None,
        point_labels: Tensor | None,
        boxes: Tensor | None = None,
        mask_input: Tensor | None = None,
        multimask_output: bool = True,
        return_logits: bool = False,
        hq_token_only: bool = False,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Predict B objects, B from 0 on: B x C x H x W masks, B x C scores and B x C x 256 x 256 logits.

        The prompts are B x N x 2, B x N, B x 4 and B x 1 x 256 x 256, on any device. Coordinates are pixels
        of the resized image, as from `transform`.
        """
        self._require_image()
        prompts = Prompts(point_coords, point_labels, boxes, mask_input)
        return self._masks(prompts, multimask_output, return_logits, hq_token_only)

    def _embed(self, pixels: np.ndarray) -> None:
        ((levels, frame),) = self._segmenter.embed([pixels])
        self.features, self.interm_features = levels[0], list(levels[1:]) or None
        self.original_size, self.input_size, self.is_image_set = frame.size, frame.input_size, True

    def _pixels(self, image: ImageLike) -> np.ndarray:
        channels = 3 if self._family else channels_of(self.model)
        if channels not in (1, 3) and isinstance(image, np.ndarray) and image.shape[2:] == (channels,):
            return as_channels(image)
        return as_array(image)

    def _masks(
        self,
        prompts: Prompts,
        multimask: bool,
        return_logits: bool,
        hq_only: bool,
        download: Callable[..., Download] | None = None,
    ) -> Any:
        """Masks, scores and logits, or their download, which needs no copy of a CUDA graph's outputs."""

        def finish(masks: Tensor, scores: Tensor, logits: Tensor) -> Any:
            return download(masks, scores, logits) if download else (masks, scores, logits)

        def use(logits: Tensor, scores: Tensor) -> Any:
            sizes = self.input_size, self.original_size
            return finish(full_size(self.model, logits, *sizes, not return_logits), scores, logits)

        if self._family:
            segmenter, (height, width) = self._segmenter, map(int, self.original_size)
            levels, frame = (self.features, *(self.interm_features or ())), segmenter.frame((height, width))
            ((logits, scores, threshold),) = segmenter.decode(
                [Embedding(levels, frame)], [prompts], multimask
            )
            return finish(enlarged(logits, frame, None if return_logits else threshold), scores, logits)
        hq: Any = {"hq_token_only": hq_only, "interm_embeddings": self.interm_features}
        if download:
            return decode(self.model, self.features, prompts, multimask, use=use, **hq)
        return use(*decode(self.model, self.features, prompts, multimask, **hq))

    def _require_image(self) -> None:
        if not self.is_image_set:
            raise RuntimeError("no image is set: call set_image before predicting")  # stock's kind of error

    def _read_prompts(self, *given: ArrayLike | None) -> tuple[Prompts, bool]:
        """`predict`'s four prompts as a batch on the CPU, and whether they came as one."""
        names = "point_coords", "point_labels", "box", "mask_input"
        points, labels, boxes, masks = map(as_numbers, names, given)
        batch: tuple[int, ...] = ()
        if boxes is not None and boxes.size != 4:
            if boxes.shape != (0,) and (boxes.ndim != 2 or boxes.shape[1] != 4):
                raise FreesamError(f"box must be X0, Y0, X1, Y1, or rows of them, not of shape {boxes.shape}")
            batch = (len(boxes),)
        require_one_batch(
            box=None if boxes is None else boxes.size // 4,
            point_coords=batch_of(points, 3),
            point_labels=None if points is None else batch_of(labels, 2),
            mask_input=batch_of(masks, 4),
        )
        if points is not None:
            if points.ndim != len(batch) + 2 or points.shape[:-2] != batch or points.shape[-1] != 2:
                wanted = ", ".join(map(str, (*batch, "N", 2)))
                raise FreesamError(f"point_coords must have shape ({wanted}), not {points.shape}")
            if labels is None:
                raise FreesamError("point_coords needs point_labels: 1 for the object, 0 for the background")
            if labels.shape != points.shape[:-1]:
                raise FreesamError(f"point_labels must have shape {points.shape[:-1]}, not {labels.shape}")
            points, labels = self.transform.apply_coords(points, self.original_size), labels.astype(np.int32)
        if masks is not None:
            encoder = getattr(self.model, "prompt_encoder", None)
            size = (*batch, 1, *getattr(encoder, "mask_input_size", masks.shape[-2:]))
            if masks.shape != size:
                raise FreesamError(f"mask_input must have shape {size}, not {masks.shape}")
        if boxes is not None:
            boxes = self.transform.apply_boxes(boxes, self.original_size).reshape(*batch, 4)

        def tensor(array: np.ndarray | None, dtype: type = np.float32) -> Tensor | None:
            return (
                None if array is None else torch.from_numpy((array if batch else array[None]).astype(dtype))
            )

        return Prompts(tensor(points), tensor(labels, np.int32), tensor(boxes), tensor(masks)), bool(batch)
