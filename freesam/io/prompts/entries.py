"""The entries that a prompt file's reader yields, in any order."""

from typing import Any, NamedTuple

from freesam.masks.records import Prompt


class Image(NamedTuple):
    """An image that the file refers to. It may appear many times."""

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
    joins: bool = False  # whether it merges with the image's other rows of the same id into one prompt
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
