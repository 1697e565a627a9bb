"""The prompt and mask types. Coordinates are pixels of the upright image."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

Point = tuple[float, float, int]  # X, Y, and 1 on the object or 0 off it
Box = tuple[float, float, float, float]  # XYXY


@dataclass(frozen=True)
class Prompt:
    """One object: a box, points, or both."""

    box: Box | None = None
    points: tuple[Point, ...] = ()
    relative: bool = False  # whether coordinates are still normalized (0 to 1), as in YOLO
    id: int | str | None = None
    category_id: int | None = None
    category: str | None = None
    score: float | None = None  # the detector's
    origin: str = ""  # its place in a prompt file, for messages
    # What is checked against the image, and does not change the mask:
    size: tuple[int, int] | None = field(default=None, compare=False)  # the height and width that it states
    sides: tuple[float, ...] = field(default=(), compare=False)  # a stated size or shape, in an unknown order
    thousands: str = field(default="", compare=False)  # a number of its box, such as 1.234, taken for 1234


@dataclass(frozen=True, eq=False)
class Mask:
    """A mask as segment-anything's generator describes it, and the prompt that gave it, if any."""

    runs: np.ndarray  # int64, over the whole image: see `rle`
    bbox: list[int]  # XYWH, where W and H are one less than the pixels spanned; zeros if the mask is empty
    predicted_iou: float
    stability_score: float
    point_coords: list[list[float]]  # those on the object
    crop_box: list[int]  # XYWH
    prompt: Prompt | None = None

    @cached_property
    def area(self) -> int:
        return int(self.runs[1::2].sum())

    @property
    def corners(self) -> list[int]:
        """XYXY of the outermost pixels."""
        x, y, width, height = self.bbox
        return [x, y, x + width, y + height]

    def record(self, segmentation: object) -> dict[str, Any]:
        """As segment-anything's generator gives it."""
        names = "area", "bbox", "predicted_iou", "point_coords", "stability_score", "crop_box"
        return {"segmentation": segmentation, **{name: getattr(self, name) for name in names}}
