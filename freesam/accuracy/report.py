"""What `freesam.check` returns."""

import math
from dataclasses import asdict, dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class EncoderCost:
    """The time and memory of one model's image encoder."""

    precision: str
    seconds: float  # for one image: the fastest run
    weight_bytes: int
    working_bytes: int | None  # the peak allocated beyond the weights; None except on CUDA


@dataclass(frozen=True, kw_only=True)
class CheckReport:
    """A model against its float reference. Print it for a summary."""

    device: str
    images: int
    masks: int
    embedding_error: float  # ||e - reference|| / ||reference||, the mean over the images
    mean_iou: float | None  # None if the reference is sure of no object in any image
    worst_iou: float | None
    max_embedding_error: float
    min_mean_iou: float
    min_worst_iou: float
    model: EncoderCost
    reference: EncoderCost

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
        fields = {
            name: None if isinstance(value, float) and not math.isfinite(value) else value
            for name, value in asdict(self).items()
        }
        return {"passed": self.passed, "failures": self.failures, **fields}

    def __str__(self) -> str:
        lines = [
            f"{self.model.precision} against {self.reference.precision} on {self.device}"
            f" (images: {self.images}, masks: {self.masks})",
            self._figure("embedding_error", "embedding error", f"at most {self.max_embedding_error:.3g}"),
            self._figure("mean_iou", "mean mask IoU", f"at least {self.min_mean_iou:g}"),
            self._figure("worst_iou", "worst mask IoU", f"at least {self.min_worst_iou:g}"),
            _cost(self.model),
            _cost(self.reference),
            "passed" if self.passed else "FAILED",
        ]
        return "\n".join(lines)

    def _figure(self, name: str, label: str, threshold: str) -> str:
        value = getattr(self, name)
        if value is None:
            return f"{label:<17}not measured: the reference is sure of no object"
        return f"{label:<17}{value:.4f}  {'FAILED' if name in self.failures else 'ok'} ({threshold})"


def _cost(cost: EncoderCost) -> str:
    line = f"{cost.precision + ' encoder':<17}{cost.seconds * 1e3:.1f} ms an image"
    line += f", {cost.weight_bytes / 2**20:.0f} MiB of weights"
    if cost.working_bytes is not None:
        line += f", {cost.working_bytes / 2**20:.0f} MiB more to run"
    return line
