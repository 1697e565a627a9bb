"""What `freesam.check` returns."""

import math
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any

from PIL import Image

from freesam.accuracy.picture import CloseUp, draw_close_ups


@dataclass(frozen=True, kw_only=True)
class EncoderCost:
    """The time and memory of one model's image encoder."""

    precision: str
    seconds: float  # for one image: the fastest run
    weight_bytes: int
    working_bytes: int | None  # the peak allocated beyond the weights; None except on CUDA


@dataclass(frozen=True, kw_only=True)
class ImageScore:
    """One image's results."""

    name: str  # the path, or "image N" for the Nth input, from 0
    embedding_error: float
    worst_iou: float | None


@dataclass(frozen=True, kw_only=True)
class LayerError:
    """The error that one linear layer adds by itself."""

    name: str  # as `sam.image_encoder.get_submodule` takes it
    error: float  # ||y - reference|| / ||reference||, both from the reference's input


@dataclass(frozen=True, kw_only=True)
class AnnotatedIoU:
    """The mean IoU with the annotated masks, by the kind of prompt."""

    model_boxes: float
    model_points: float
    reference_boxes: float
    reference_points: float


@dataclass(frozen=True, kw_only=True)
class CheckReport:
    """A model against its float reference. Print it for a summary."""

    device: str
    images: int
    masks: int
    embedding_error: float  # ||e - reference|| / ||reference||, the mean over the images
    mean_iou: float | None  # None if the reference found no clear object in any image
    worst_iou: float | None
    max_embedding_error: float
    min_mean_iou: float
    min_worst_iou: float
    model: EncoderCost
    reference: EncoderCost
    annotated_iou: AnnotatedIoU | None = None  # None without annotations
    worst_images: tuple[ImageScore, ...] = ()  # the largest embedding error first
    worst_layers: tuple[LayerError, ...] = ()
    _close_ups: tuple[CloseUp, ...] = field(default=(), repr=False, compare=False)
    _has_masks: bool = field(default=True, repr=False)  # false for a model that only embeds

    @property
    def failures(self) -> list[str]:
        """The names of the figures that miss their thresholds. NaN misses every threshold."""
        met = {
            "embedding_error": self.embedding_error <= self.max_embedding_error,
            "mean_iou": self.mean_iou is None or self.mean_iou >= self.min_mean_iou,
            "worst_iou": self.worst_iou is None or self.worst_iou >= self.min_worst_iou,
        }
        return [name for name, ok in met.items() if not ok]

    @property
    def passed(self) -> bool:
        return not self.failures

    def to_dict(self) -> dict[str, Any]:
        """Every attribute, ready for strict JSON: a figure that is not finite becomes None."""
        return {"passed": self.passed, "failures": self.failures, **_plain(self)}

    def picture(self) -> Image.Image:
        """The masks of lowest IoU, a row each: the reference's, the model's, and their difference."""
        return draw_close_ups(self._close_ups, self.reference.precision, self.model.precision)

    def __str__(self) -> str:
        lines = [
            f"{self.model.precision} against {self.reference.precision} on {self.device}"
            f" (images: {self.images}, masks: {self.masks})",
            self._figure("embedding_error", "embedding error", f"at most {self.max_embedding_error:.3g}"),
            *self._ious(),
            *self._annotated(),
            _cost(self.model),
            _cost(self.reference),
            # With one image, these would repeat the figures above.
            *_listed("worst images", [_image(score) for score in self.worst_images if self.images > 1]),
            *_listed("worst layers", [f"{layer.error:.4f}  {layer.name}" for layer in self.worst_layers]),
            "passed" if self.passed else "FAILED",
        ]
        return "\n".join(lines)

    def _figure(self, name: str, label: str, threshold: str) -> str:
        value = getattr(self, name)
        if value is None:
            return f"{label:<17}not measured: the reference found no clear object"
        return f"{label:<17}{value:.4f}  {'FAILED' if name in self.failures else 'ok'} ({threshold})"

    def _ious(self) -> list[str]:
        mean = self._figure("mean_iou", "mean mask IoU", f"at least {self.min_mean_iou:g}")
        worst = self._figure("worst_iou", "worst mask IoU", f"at least {self.min_worst_iou:g}")
        return [mean, worst] if self._has_masks else []

    def _annotated(self) -> list[str]:
        if (iou := self.annotated_iou) is None:
            return []
        rows = [
            f"{iou.model_boxes:.4f}  from boxes (the reference: {iou.reference_boxes:.4f})",
            f"{iou.model_points:.4f}  from points (the reference: {iou.reference_points:.4f})",
        ]
        return _listed("annotated mIoU", rows)


def _plain(value: Any) -> Any:
    if is_dataclass(value):
        return {f.name: _plain(getattr(value, f.name)) for f in fields(value) if not f.name.startswith("_")}
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _listed(label: str, rows: list[str]) -> list[str]:
    return [f"{'' if index else label:<17}{row}" for index, row in enumerate(rows)]


def _image(score: ImageScore) -> str:
    line = f"{score.embedding_error:.4f}  {score.name}"
    return line if score.worst_iou is None else f"{line} (worst mask IoU {score.worst_iou:.4f})"


def _cost(cost: EncoderCost) -> str:
    line = f"{cost.precision + ' encoder':<17}{cost.seconds * 1e3:.1f} ms per image"
    line += f", {cost.weight_bytes / 2**20:.0f} MiB of weights"
    if cost.working_bytes is not None:
        line += f", {cost.working_bytes / 2**20:.0f} MiB of working memory"
    return line
