"""The names of `sam2.sam2_image_predictor`."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from freesam.errors import FreesamError
from freesam.io.images import ImageLike
from freesam.kernels.transfer import Download
from freesam.models.decoder.prompts import Prompts, as_numbers
from freesam.models.replaced import replaced_method
from freesam.models.sam.decoding import decode
from freesam.models.sam2.model import Sam2
from freesam.models.sam2.segmenter import Sam2Segmenter
from freesam.sam2.build_sam import build_sam2_hf
from freesam.sam2.utils.transforms import SAM2Transforms, pixels_of
from freesam.segmentation.prompted import enlarged

__all__ = ["SAM2ImagePredictor"]

LOGIT_LIMIT = 32.0  # of the low-resolution logits that are returned

Arrays = tuple[np.ndarray, np.ndarray, np.ndarray]
Prompt = ArrayLike | None


def _download(*results: Tensor) -> Download:
    return Download(*(result.squeeze(0).float() for result in results), sleeps=False)


class SAM2ImagePredictor:
    """Embeds images once, then predicts masks for any number of prompts. The calls are Meta's."""

    def __init__(
        self,
        sam_model: Sam2,
        mask_threshold: float = 0.0,
        max_hole_area: float = 0.0,
        max_sprinkle_area: float = 0.0,
        **kwargs: Any,
    ) -> None:
        """max_hole_area, max_sprinkle_area: fill holes and specks of at most this many of the logits."""
        if not isinstance(getattr(sam_model, "_orig_mod", sam_model), Sam2):
            raise FreesamError(
                "the model must be a SAM 2 from freesam.sam2.build_sam or freesam.load, "
                f"not a {type(sam_model).__module__}.{type(sam_model).__name__}"
            )
        self.model, self.mask_threshold, side = sam_model, mask_threshold, sam_model.image_size
        self._transforms = SAM2Transforms(side, mask_threshold, max_hole_area, max_sprinkle_area)
        self._bb_feat_sizes = [(side // stride, side // stride) for stride in (4, 8, 16)]
        self.reset_predictor()

    @classmethod
    def from_pretrained(cls, model_id: str, **kwargs: Any) -> Self:
        """The keywords go to both `build_sam2` and the constructor."""
        return cls(build_sam2_hf(model_id, **kwargs), **kwargs)

    @property
    def device(self) -> torch.device:
        return self.model.device

    def reset_predictor(self) -> None:
        self._is_image_set = self._is_batch = False
        self._features: Any = None
        self._orig_hw: Any = None

    def set_image(self, image: ImageLike) -> None:
        """Compute the embedding of an RGB array, a PIL image or a path. If this fails, no image is set."""
        self._set_images([image])

    def set_image_batch(self, image_list: Sequence[ImageLike]) -> None:
        """As `set_image`, for `predict_batch`."""
        if not isinstance(image_list, list | tuple) or not image_list:
            raise FreesamError("image_list must be a list of one or more images")
        self._set_images(image_list)
        self._is_batch = True

    def get_image_embedding(self) -> Tensor:
        """The coarsest level, B x 256 x 64 x 64."""
        self._require_image()
        return self._features["image_embed"]

    def predict(
        self,
        point_coords: Prompt = None,
        point_labels: Prompt = None,
        box: Prompt = None,
        mask_input: Prompt = None,
        multimask_output: bool = True,
        return_logits: bool = False,
        normalize_coords: bool = True,
    ) -> Arrays:
        """float32 masks C x H x W, scores C and logits C x 256 x 256. Several objects add a first axis.

        point_coords, point_labels: N x 2 and N, or B x N x 2 and B x N. 1 is the object and 0 the background.
        box: X0, Y0, X1, Y1, or B rows of them.
        mask_input: 1 x 256 x 256 logits from an earlier call, or B of them.
        multimask_output: whether C is 3 or 1.
        return_logits: whether the masks are logits instead of 0 and 1.
        normalize_coords: whether coordinates are in the image's pixels. Otherwise they are from 0 to 1.
        """
        self._require_image()
        prompts = point_coords, point_labels, box, mask_input
        return self._predict_arrays(prompts, multimask_output, return_logits, normalize_coords, -1)

    def predict_batch(
        self,
        point_coords_batch: Sequence[Prompt] | None = None,
        point_labels_batch: Sequence[Prompt] | None = None,
        box_batch: Sequence[Prompt] | None = None,
        mask_input_batch: Sequence[Prompt] | None = None,
        multimask_output: bool = True,
        return_logits: bool = False,
        normalize_coords: bool = True,
    ) -> tuple[list[np.ndarray], list[np.ndarray], list[np.ndarray]]:
        """As `predict`, with a list entry for each image of `set_image_batch` in the prompts and results."""
        if not (self._is_batch and self._is_image_set):
            raise RuntimeError("no batch is set: call set_image_batch before predict_batch")
        count = len(self._features["image_embed"])
        given = point_coords_batch, point_labels_batch, box_batch, mask_input_batch
        if wrong := [len(prompts) for prompts in given if prompts is not None and len(prompts) != count]:
            raise FreesamError(f"{count} images are set, and a list of prompts has {wrong[0]} entries")
        each = zip(*([None] * count if prompts is None else prompts for prompts in given), strict=True)
        flags = multimask_output, return_logits, normalize_coords
        results = [self._predict_arrays(prompts, *flags, index) for index, prompts in enumerate(each)]
        masks, scores, logits = map(list, zip(*results, strict=True))
        return masks, scores, logits

    def _prep_prompts(
        self,
        point_coords: Prompt,
        point_labels: Prompt,
        box: Prompt,
        mask_logits: Prompt,
        normalize_coords: bool,
        img_idx: int = -1,
    ) -> tuple[Tensor | None, ...]:
        """The mask, points, labels and boxes as batches on the device, in the model's pixels."""
        prompts = self._read((point_coords, point_labels, box, mask_logits), normalize_coords, img_idx)
        return tuple(None if part is None else part.to(self.device) for part in (prompts.masks, *prompts[:3]))

    def _predict(
        self,
        point_coords: Tensor | None,
        point_labels: Tensor | None,
        boxes: Tensor | None = None,
        mask_input: Tensor | None = None,
        multimask_output: bool = True,
        return_logits: bool = False,
        img_idx: int = -1,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """From `_prep_prompts`' tensors, on any device: masks (bool or logits), scores and logits."""
        self._require_image()
        prompts = Prompts(point_coords, point_labels, boxes, mask_input)
        return self._decode(prompts, multimask_output, return_logits, img_idx, lambda *results: results)

    def _decode(
        self, prompts: Prompts, multimask: bool, return_logits: bool, index: int, then: Callable[..., Any]
    ) -> Any:
        """`then` of the masks, scores and logits, which it gets before the model is checked for changes."""
        levels = self._features["image_embed"], *self._features["high_res_feats"]
        height, width = map(int, self._orig_hw[index])
        features, *skips = (level if level.shape[0] == 1 else level[index][None] for level in levels)
        threshold = None if return_logits else self.mask_threshold

        def finish(logits: Tensor, scores: Tensor) -> Any:
            if replaced_method(self._transforms, "postprocess_masks"):
                masks = self._transforms.postprocess_masks(logits.clone(), (height, width))
                masks = masks if threshold is None else masks > threshold
            else:
                frame = Sam2Segmenter(self.model).frame((height, width))
                masks = enlarged(self._transforms._filled(logits), frame, threshold)
            return then(masks, scores.clone(), logits.clamp(-LOGIT_LIMIT, LOGIT_LIMIT))

        return decode(self.model, features, prompts, multimask, skips=skips, use=finish)

    def _set_images(self, images: Sequence[ImageLike]) -> None:
        self.reset_predictor()
        segmenter, arrays = Sam2Segmenter(self.model), [pixels_of(image) for image in images]
        if replaced_method(self._transforms, "__call__"):
            squares = torch.stack([self._transforms(image) for image in images]).to(self.device)
        else:
            squares = segmenter.prepare(arrays)
        features, *skips = segmenter.levels(squares)
        self._features = {"image_embed": features, "high_res_feats": skips}
        self._orig_hw, self._is_image_set = [pixels.shape[:2] for pixels in arrays], True

    def _require_image(self) -> None:
        if not self._is_image_set:
            raise RuntimeError("no image is set: call set_image first")  # Meta's kind of error

    def _predict_arrays(
        self, given: Sequence[Any], multimask: bool, return_logits: bool, normalize: bool, index: int
    ) -> Arrays:
        if replaced_method(self, "_prep_prompts", "_predict"):  # which may count on the device's tensors
            points, labels, boxes, masks = given
            masks, points, labels, boxes = self._prep_prompts(points, labels, boxes, masks, normalize, index)
            results = self._predict(points, labels, boxes, masks, multimask, return_logits, img_idx=index)
            started = _download(*results)
        else:
            started = self._decode(
                self._read(given, normalize, index), multimask, return_logits, index, _download
            )
        full, scores, logits = started.wait()
        return full, scores, logits

    def _read(self, given: Sequence[Prompt], normalize: bool, index: int) -> Prompts:
        """`predict`'s four prompts as a batch on the CPU."""
        names = "point_coords", "point_labels", "box", "mask_input"
        arrays = map(as_numbers, names, given)
        points, labels, boxes, masks = (
            x if x is None else torch.from_numpy(x.astype(np.float32)) for x in arrays
        )
        if points is not None:
            if points.ndim not in (2, 3) or points.shape[-1] != 2:
                raise FreesamError(f"point_coords must be N x 2 or B x N x 2, not {tuple(points.shape)}")
            if labels is None:
                raise FreesamError("point_coords needs point_labels: 1 for the object, 0 for the background")
            if labels.shape != (shape := tuple(points.shape[:-1])):
                raise FreesamError(f"point_labels must have shape {shape}, not {tuple(labels.shape)}")
            points = self._transforms.transform_coords(points, normalize, self._orig_hw[index])
            points, labels = (
                (points, labels.int()) if points.ndim == 3 else (points[None], labels.int()[None])
            )
        if boxes is not None:
            if boxes.shape[-1:] not in ((4,), (0,)) and boxes.shape[-2:] != (2, 2):
                shape = tuple(boxes.shape)
                raise FreesamError(f"box must be X0, Y0, X1, Y1, or rows of them, not of shape {shape}")
            boxes = self._transforms.transform_boxes(boxes, normalize, self._orig_hw[index])
        masks = masks[None] if masks is not None and masks.ndim == 3 else masks
        return Prompts(points, None if points is None else labels, boxes, masks)
