"""The --point and --box options."""

import math
from dataclasses import dataclass
from pathlib import Path

from freesam.errors import FreesamError

Point = tuple[float, float, int]
Box = tuple[float, float, float, float]


@dataclass(frozen=True)
class Prompts:
    """Points (X, Y, label) and boxes (XYXY), in pixels of the upright image."""

    points: list[Point]
    boxes: list[Box]

    @classmethod
    def parse(cls, points: list[str], boxes: list[str]) -> "Prompts":
        prompts = cls([_point(text) for text in points], [_box(text) for text in boxes])
        if points and not any(label for _, _, label in prompts.points):
            raise FreesamError("the points make a mask of their own, so one --point must have label 1")
        return prompts

    def require_inside(self, image: Path, width: int, height: int) -> None:
        """Refuse a point outside the image, and a box that lies wholly outside it."""
        outside = f"is outside the image, which is {width} pixels wide and {height} high"
        for x, y, _ in self.points:
            if not (0 <= x < width and 0 <= y < height):
                raise FreesamError(f"{image}: point {x:g},{y:g} {outside}")
        for x0, y0, x1, y1 in self.boxes:
            if x1 <= 0 or y1 <= 0 or x0 >= width or y0 >= height:
                raise FreesamError(f"{image}: box {x0:g},{y0:g},{x1:g},{y1:g} {outside}")


def _point(text: str) -> Point:
    match _numbers(text):
        case [x, y]:
            return x, y, 1
        case [x, y, 0 | 1 as label]:
            return x, y, int(label)
    raise FreesamError(
        f"--point takes X,Y or X,Y,LABEL with label 1 (object) or 0 (background), not {text!r}"
    )


def _box(text: str) -> Box:
    match _numbers(text):
        case [x0, y0, x1, y1] if x0 < x1 and y0 < y1:
            return x0, y0, x1, y1
    raise FreesamError(f"--box takes X0,Y0,X1,Y1 with X0 < X1 and Y0 < Y1, not {text!r}")


def _numbers(text: str) -> list[float]:
    """The comma-separated numbers; none at all unless each is a finite number."""
    try:
        numbers = [float(part) for part in text.split(",")]
    except ValueError:
        return []
    return numbers if all(map(math.isfinite, numbers)) else []
