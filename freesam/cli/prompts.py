"""The --point and --box options."""

import math

from freesam.errors import FreesamError
from freesam.io.records import Box, Point, Prompt


def parse_prompts(points: list[str], boxes: list[str]) -> tuple[Prompt, ...]:
    """One prompt for each box, then one for the points together."""
    clicks, prompts = tuple(map(_point, points)), tuple(Prompt(_box(text)) for text in boxes)
    if clicks and not any(label for _, _, label in clicks):
        raise FreesamError("the points make a mask of their own, so one --point must have label 1")
    return (*prompts, Prompt(points=clicks)) if clicks else prompts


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
