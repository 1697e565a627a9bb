"""What the readers of annotation tools share: an image with its list of objects, and rotated boxes."""

import cmath
import posixpath
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from freesam.errors import FreesamError
from freesam.io.prompts import rows
from freesam.io.prompts.columns import fields
from freesam.io.prompts.entries import Entry, Image, Note, Row, Source
from freesam.io.prompts.values import bounds, number, shown
from freesam.masks.records import Box, Prompt


def annotated(image: Image, objects: Iterable[Any], prompt: Callable[[Any], Prompt]) -> Iterator[Entry]:
    """The image, then a Row or a Note for each object."""
    yield image._replace(size=None)
    for place, one in enumerate(objects, 1):
        origin = f"{image.origin} object {place}"
        try:
            found = prompt(one)
            yield Row(image.key, replace(found, origin=origin, size=found.size or image.size))
        except FreesamError as error:
            yield Note(f"{origin}: {error}")


def stem(source: Source) -> str:
    return posixpath.splitext(source.name)[0]


def named_image(source: Source, stated: str, size: tuple[int, int] | None) -> Image:
    """The image of a file that is named after it, and that may also state its name."""
    return Image(source.name, stated or stem(source), source.name, size=size, stem=stem(source))


def box_prompt(record: Any, **more: Any) -> Prompt:
    """Read an object with a box as one of our own rows, in which `more` replaces its fields."""
    if not isinstance(record, dict):
        raise FreesamError(f"{shown(record)} is not an object")
    prompt = rows.prompt(fields((record | more).items()), "")
    if prompt.box is None:
        raise FreesamError("it has no box")
    return prompt


def vertices(points: list[Any]) -> list[complex]:
    if not points or not all(isinstance(point, list) and len(point) == 2 for point in points):
        raise FreesamError(f"points is {shown(points)}, and must be pairs of x and y")
    return [complex(number(x, "x"), number(y, "y")) for x, y in points]


def around(points: list[complex]) -> Box:
    return bounds([point.real for point in points], [point.imag for point in points])


def rotated(corners: Box, radians: float, pivot: complex | None = None) -> Box:
    """The box around a box that is turned clockwise about `pivot`, or else about its centre."""
    if not radians:
        return corners
    x0, y0, x1, y1 = corners
    pivot = complex(x0 + x1, y0 + y1) / 2 if pivot is None else pivot
    return around(
        [pivot + (complex(x, y) - pivot) * cmath.rect(1, radians) for x in (x0, x1) for y in (y0, y1)]
    )
