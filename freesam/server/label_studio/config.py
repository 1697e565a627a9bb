"""What a project's labelling configuration says of its brush and its image."""

from typing import NamedTuple
from xml.etree import ElementTree

from freesam.errors import FreesamError


class Brush(NamedTuple):
    """A BrushLabels tag."""

    name: str
    image: str  # the name of the Image tag that it paints on
    field: str  # of a task's data, which has that image's URL
    labels: list[str]


def find_brush(config: str, image: str | None) -> Brush:
    """The first that paints on the Image tag of this name, or on any."""
    try:
        root = ElementTree.fromstring(config)
    except (ElementTree.ParseError, ValueError) as error:
        raise FreesamError(f"the labelling configuration is not valid XML: {error}") from error
    fields = {tag.get("name"): tag.get("value", "").removeprefix("$") for tag in root.iter("Image")}
    for tag in root.iter("BrushLabels"):
        name, target = tag.get("name"), tag.get("toName", "")
        if name and fields.get(target) and image in (None, target):
            labels = [one.get("alias") or one.get("value", "") for one in tag.iter("Label")]
            return Brush(name, target, fields[target], labels)
    raise FreesamError("the labelling configuration needs a BrushLabels tag whose toName is the Image tag")
