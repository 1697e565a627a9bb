"""What the reader of a prompt file gives, in any order."""

from typing import Any, NamedTuple

from freesam.masks.records import Prompt


class Image(NamedTuple):
    """An image that the file speaks of. It may be given many times."""

    key: str  # what its rows call it
    reference: str  # a path, a file name, a stem or a number
    origin: str
    id: int | str | None = None
    size: tuple[int, int] | None = None  # height and width
    declared: bool = False  # by a COCO file, whose name for it is kept
    mirrored: bool = False  # `reference` is a label file's path without its suffix, and all of it must match


class Row(NamedTuple):
    key: str
    prompt: Prompt
    joins: bool = False  # whether it makes one prompt with the image's other rows that have its id
    segmentation: Any = None  # COCO's, if it was asked for


class Category(NamedTuple):
    record: dict[str, Any]  # COCO's, with an integer "id" and a "name"


class Header(NamedTuple):
    key: str
    value: Any


class Note(NamedTuple):
    message: str
    problem: bool = True  # or else a warning


Entry = Image | Row | Category | Header | Note
