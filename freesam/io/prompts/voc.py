"""Pascal VOC: an XML file for each image."""

import math
from collections.abc import Iterator
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from freesam.errors import FreesamError, prefixed
from freesam.io.prompts.columns import fields, read_box
from freesam.io.prompts.entries import Entry, Source
from freesam.io.prompts.shapes import annotated, named_image, rotated
from freesam.io.prompts.values import box, image_size, number
from freesam.masks.records import Box, Prompt

_CENTRED = ("cx", "cy", "w", "h")


def read(source: Source) -> Iterator[Entry]:
    with source.open() as file, prefixed(source.name):
        try:
            root = ElementTree.parse(file.buffer).getroot()  # XML states its own encoding
        except (ElementTree.ParseError, ValueError, LookupError) as error:
            raise FreesamError(f"not valid XML ({error})") from None
        if root.tag != "annotation":
            raise FreesamError(f"not Pascal VOC: it holds <{root.tag}>, not <annotation>")
        size = image_size(_text(root, "size/height"), _text(root, "size/width"))
    image = named_image(source, _text(root, "filename") or "", size)
    yield from annotated(image, root.iterfind("object"), _prompt)


def _prompt(element: Element) -> Prompt:
    corners: Box | None
    if element.find("robndbox") is not None:  # roLabelImg's
        corners = box([_text(element, f"robndbox/{name}") for name in _CENTRED], "cxcywh", _CENTRED)
        angle = number(_text(element, "robndbox/angle"), "angle")
    else:
        parts = (part for path in ("rotation", "angle", "bndbox/*") for part in element.iterfind(path))
        corners = read_box(fields((part.tag, part.text) for part in parts))[0]
        degrees = _text(element, "attributes/attribute[name='rotation']/value")  # CVAT's
        angle = math.radians(number(degrees or 0, "rotation"))
    if corners is None:
        raise FreesamError("it needs a bndbox with xmin, ymin, xmax and ymax")
    return Prompt(rotated(corners, angle), category=_text(element, "name"))


def _text(element: Element, path: str) -> str | None:
    return element.findtext(path, "").strip() or None
