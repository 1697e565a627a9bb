"""Points and boxes as the one tensor that the decoder's kernels take."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from freesam.errors import FreesamError
from freesam.kernels.decoder_operands import CORNER, UNLABELLED, UNPLACED
from freesam.models.decoder.variants import is_sam2, own_tokens

# The labels that a point may have, and their kinds.
_KINDS = (0, 1, -1), (0, 1, UNPLACED)
_SAM2_KINDS = (0, 1, -1, 2, 3), (0, 1, UNPLACED, CORNER, CORNER + 1)


class Prompts(NamedTuple):
    """B prompts of one shape, as for segment-anything's `predict_torch`, in the resized image's pixels."""

    points: Tensor | None = None  # [B, N, 2]
    labels: Tensor | None = None  # [B, N]
    boxes: Tensor | None = None  # [B, 4]
    masks: Tensor | None = None  # [B or 1, 1, 4 h, 4 w]

    def size(self) -> int:
        for part in (self.points, self.boxes, self.masks):
            if part is not None:
                return part.shape[0]
        return 1

    def split(self, size: int) -> list["Prompts"]:
        """Batches of at most `size`. Each keeps a mask that all prompts share."""
        whole = self.size()
        return [
            Prompts._make(x if x is None or len(x) < whole else x[start : start + size] for x in self)
            for start in range(0, whole, size)
        ]

    def tokens(self) -> int:
        """How many tokens a prompt adds to the decoder's own. Points without a box get a "not a point"."""
        points = 0 if self.points is None else self.points.shape[1]
        return points + (2 if self.boxes is not None else int(self.points is not None))

    def with_boxes_as_points(self) -> "Prompts":
        """As SAM 2 takes them: a box's corners, labelled 2 and 3, come before the points."""
        if self.boxes is None:
            return self
        device = self.boxes.device
        points = moved(self.boxes, device).reshape(-1, 2, 2)
        labels = torch.arange(2, 4, device=device).expand(len(points), 2)
        if self.points is not None and self.labels is not None:
            points = torch.cat([points, moved(self.points, device)], 1)
            labels = torch.cat([labels, moved(self.labels, device)], 1)
        return Prompts(points, labels, None, self.masks)

    def checked(self, mask_size: tuple[int, int]) -> "Prompts":
        """These prompts, if their shapes fit. One prompt with several masks is repeated for each."""
        points, labels, boxes, masks = self
        for name, part in zip(self._fields, self, strict=True):
            if not isinstance(part, Tensor | None) or (part is not None and part.ndim == 0):
                kind = type(part).__name__
                raise FreesamError(f"the {name} must be a tensor with a batch axis, not {kind}")
        batch = self.size()
        shared = batch == 1 or batch_of(masks, 4) == 1
        require_one_batch(
            point_coords=batch_of(points, 3),
            point_labels=None if points is None else batch_of(labels, 2),
            boxes=len(boxes) if boxes is not None and boxes.shape[1:] in ((4,), (1, 4)) else None,
            mask_input=None if shared else batch_of(masks, 4),
        )
        if points is not None:
            if points.ndim != 3 or points.shape[2] != 2:
                raise FreesamError(f"point_coords must have shape (B, N, 2), not {tuple(points.shape)}")
            if labels is None or labels.shape != points.shape[:2]:
                given = None if labels is None else tuple(labels.shape)
                raise FreesamError(f"point_labels must have shape {tuple(points.shape[:2])}, not {given}")
        if boxes is not None and boxes.numel() != 4 * batch:
            raise FreesamError(f"boxes must have shape (B, 4), one for each prompt, not {tuple(boxes.shape)}")
        if masks is not None and batch == 1 and masks.shape[1:] == (1, *mask_size):
            parts = points, labels, None if boxes is None else boxes.reshape(1, 4)
            return Prompts._make(
                [*(x if x is None else x.expand(len(masks), *x.shape[1:]) for x in parts), masks]
            )
        if masks is not None and masks.shape not in (
            (1, *mask_size),
            *((n, 1, *mask_size) for n in (1, batch)),
        ):
            wanted = (batch, 1, *mask_size)
            raise FreesamError(f"the masks must have shape {wanted}, not {tuple(masks.shape)}")
        return self


def as_numbers(name: str, values: ArrayLike | None) -> np.ndarray | None:
    """A caller's list, array or tensor as finite float64."""
    if values is None:
        return None
    if isinstance(values, Tensor):  # a detector's boxes
        values = values.detach().cpu().double().numpy()
    try:
        array = np.asarray(values).astype(np.float64, order="C")
    except (TypeError, ValueError) as error:
        raise FreesamError(f"{name} must be an array of numbers") from error
    if not np.isfinite(array).all():
        raise FreesamError(f"{name} holds NaN or infinity")
    return array


def batch_of(prompt: Tensor | np.ndarray | None, ndim: int) -> int | None:
    """The length of its batch axis, which it has if it has `ndim` axes."""
    return prompt.shape[0] if prompt is not None and prompt.ndim == ndim else None


def require_one_batch(**sizes: int | None) -> None:
    """Reject arguments whose batch sizes differ. None stands for one that has no batch."""
    given = [(name, size) for name, size in sizes.items() if size is not None]
    for name, size in given[1:]:
        first, wanted = given[0]
        if size != wanted:
            raise FreesamError(
                f"{first} has a batch of {wanted} and {name} a batch of {size}: give one for each prompt"
            )


def moved(part: Tensor, device: torch.device) -> Tensor:
    """A prompt on the device. One made from NumPy's numbers is float64, which MPS lacks."""
    return (part.float() if part.dtype == torch.float64 else part).to(device)


def _workable(part: Tensor, device: torch.device) -> Any:
    """Packing adds to every click's latency, and on a CPU NumPy does it five times as fast as torch."""
    if device.type != "cpu":
        return moved(part, device)
    return (part if part.dtype in (torch.float32, torch.int32) else part.float()).numpy(force=True)


@functools.cache
def _constant(rows: tuple[tuple[float, ...], ...], device: torch.device) -> Any:
    with torch.inference_mode(False):
        return _workable(torch.tensor(rows, dtype=torch.float32, device=device), device)


@functools.cache
def _blank(outputs: int, points: int, boxed: bool, used: int, length: int, device: torch.device) -> Any:
    """A prompt [length, 4] without its coordinates and labels."""
    kinds = [UNPLACED + 1 + i for i in range(outputs)] + [UNPLACED] * points + [CORNER, CORNER + 1] * boxed
    kinds += [UNPLACED] * (length - len(kinds))
    return _constant(
        tuple((0, 0, kind, 0 if i < used else -math.inf) for i, kind in enumerate(kinds)), device
    )


def pack(prompts: Prompts, sam: Any, length: int) -> Tensor:
    """[B, length, 4], as `decoder_operands` describes it, on the device of the points or the boxes."""
    (points, labels, boxes, _), decoder = prompts, sam.mask_decoder
    first, batch = own_tokens(decoder), prompts.size()
    device = next((part.device for part in (points, boxes) if part is not None), torch.device("cpu"))
    count = 0 if points is None else points.shape[1]
    result = torch.empty((batch, length, 4), dtype=torch.float32, device=device)
    packed, end = _workable(result, device), first + count
    packed[:] = _blank(first, count, boxes is not None, first + prompts.tokens(), length, device)
    if points is not None and labels is not None:
        known, kinds = _constant(_SAM2_KINDS if is_sam2(decoder) else _KINDS, device)
        matches = _workable(labels, device)[..., None] == known
        packed[:, first:end, :2] = _workable(points, device)
        packed[:, first:end, 2] = (matches * (kinds - UNLABELLED)).sum(-1) + UNLABELLED
    if boxes is not None:
        packed[:, end : end + 2, :2] = _workable(boxes, device).reshape(batch, 2, 2)
    for axis, side in enumerate(reversed(sam.prompt_encoder.input_image_size)):
        packed[..., axis] = (packed[..., axis] + 0.5) / side  # the pixel's centre
    return result


def token_centres(grid: tuple[int, int]) -> Tensor:
    """The image tokens' centres as one prompt [1, h w, 4] of unlabelled points."""
    y, x = torch.meshgrid(*((torch.arange(side) + 0.5) / side for side in grid), indexing="ij")
    return torch.stack([x, y, torch.full_like(x, UNLABELLED), torch.zeros_like(x)], -1).view(1, -1, 4).float()
