"""Create ML: a list of images with their annotations. x and y are a box's centre."""

from collections.abc import Iterator
from typing import Any

from freesam.io.prompts.entries import Entry, Image, Source
from freesam.io.prompts.shapes import annotated, box_prompt
from freesam.io.prompts.values import need
from freesam.masks.records import Prompt


def recognises(record: dict[str, Any]) -> bool:
    image, annotations = _keys(record)
    match record.get(annotations):
        case [] | [{"coordinates": _}, *_]:
            return image in record
    return False


def entries(record: dict[str, Any], origin: str, source: Source) -> Iterator[Entry]:
    image, annotations = _keys(record)
    name = need(record, image, str)
    yield from annotated(Image(name, name, origin), need(record, annotations, list), _prompt)


def _keys(record: dict[str, Any]) -> tuple[str, str]:
    """Apple's documentation has one spelling, and labelImg and Roboflow write the other."""
    image = "imagefilename" if "imagefilename" in record else "image"
    return image, "annotation" if "annotation" in record else "annotations"


def _prompt(annotation: Any) -> Prompt:
    coordinates = need(annotation, "coordinates", dict)
    return box_prompt(annotation | coordinates, box_format="cxcywh")
