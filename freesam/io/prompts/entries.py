"""A prompt file, and the entries that its reader yields, in any order."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from freesam.errors import FreesamError
from freesam.masks.records import Prompt


class Source(NamedTuple):
    path: Path
    name: str  # its path inside the folder that was given, or else its file name

    def open(self) -> TextIO:
        """Bytes that are not UTF-8 are kept as Python keeps them in file names, so that they match."""
        with self.path.open("rb") as file:
            return self.path.open(encoding=json.detect_encoding(file.read(4)), errors="surrogateescape")


class Image(NamedTuple):
    """An image that the file refers to. It may appear many times."""

    key: str  # what its rows call it
    reference: str  # a path, a file name, a stem or a number
    origin: str
    id: int | str | None = None
    size: tuple[int, int] | None = None  # height and width
    declared: bool = False  # by a COCO file, whose name for it is kept
    mirrored: bool = False  # `reference` is a label file's path without its suffix, and all of it must match
    stem: str = ""  # of an annotation file that is named after its image, and may have been renamed with it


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
    file: str = ""  # in a folder, the file that it is about
    kind: str = ""  # in COCO, what it is about: "image", "annotation" or "category"
    key: str | None = None  # and that record's id


Entry = Image | Row | Category | Header | Note


def or_note(entries: Iterable[Entry], origin: str, **about: Any) -> Iterator[Entry]:
    """The entries, up to an error, which becomes a Note."""
    try:
        yield from entries
    except FreesamError as error:
        yield Note(f"{origin}: {error}", **about)
