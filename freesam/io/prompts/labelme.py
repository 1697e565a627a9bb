"""labelme: a JSON file for each image, with a list of shapes."""

import posixpath
from collections.abc import Iterator
from typing import Any

from freesam.errors import FreesamError
from freesam.io.prompts.entries import Entry, Note, Source
from freesam.io.prompts.shapes import annotated, around, named_image, vertices
from freesam.io.prompts.values import image_size, need, shown, text
from freesam.masks.records import Prompt

# A mask's points are its corners. "rotation" is X-AnyLabeling's name for an oriented rectangle.
_OUTLINES = ("rectangle", "oriented_rectangle", "rotation", "polygon", "mask")
_IGNORE = "__ignore__"  # the label of a region that is not annotated


def recognises(record: dict[str, Any]) -> bool:
    return isinstance(record.get("shapes"), list)


def entries(record: dict[str, Any], origin: str, source: Source) -> Iterator[Entry]:
    stated = str(record.get("imagePath") or "").replace("\\", "/")  # relative to the file
    stated = stated and posixpath.join(posixpath.dirname(source.name), stated)
    image = named_image(source, stated, image_size(record.get("imageHeight"), record.get("imageWidth")))
    shapes = [
        one
        for one in need(record, "shapes", list)
        if not isinstance(one, dict) or one.get("label") != _IGNORE
    ]
    objects: dict[object, list[Any]] = {}
    for place, shape in enumerate(shapes):
        # Shapes with the same label and group are the parts of one object.
        is_part = isinstance(shape, dict) and shape.get("group_id") is not None
        objects.setdefault(str((shape["group_id"], shape.get("label"))) if is_part else place, []).append(
            shape
        )
    yield from annotated(image._replace(key=origin), objects.values(), _prompt)
    if ignored := len(need(record, "shapes", list)) - len(shapes):
        yield Note(f"{source.name}: skipped its {_IGNORE} shapes: {ignored}", problem=False)


def _prompt(parts: list[Any]) -> Prompt:
    outline, clicks = [], []
    for shape in parts:
        points, kind = vertices(need(shape, "points", list)), shape.get("shape_type") or "polygon"
        if kind == "point":
            clicks += points
        elif kind == "circle":  # its centre, and a point on it
            outline += [points[0] + abs(points[-1] - points[0]) * corner for corner in (-1 - 1j, 1 + 1j)]
        elif kind in _OUTLINES:
            outline += points
        else:
            raise FreesamError(
                f"a shape of the type {shown(kind)} is neither a point nor an object's outline"
            )
    return Prompt(
        around(outline) if outline else None,
        tuple((click.real, click.imag, 1) for click in clicks),
        category=text(parts[0].get("label") or "", "label") or None,
    )
