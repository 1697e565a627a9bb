"""A prompt file, and the entries that its reader yields, in any order."""

import io
import json
import os
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from freesam.errors import FreesamError, first_line
from freesam.io.walking import walk
from freesam.masks.records import Prompt


class Source(NamedTuple):
    path: Path
    name: str  # its path inside the folder that was given, or else its file name
    is_ignored: Callable[[str], bool] = lambda path: False  # for the files in a folder

    @contextmanager
    def open(self) -> Iterator[TextIO]:
        """Bytes that are not UTF-8 are kept as Python keeps them in file names, so that they match."""
        try:
            if self.path.is_fifo() or self.path.is_char_device():  # a file is read more than once
                raise OSError("prompts cannot come from a pipe or a device: save them to a file")
            with self.path.open("rb") as file:
                encoding = json.detect_encoding(file.peek()[:4])
                with io.TextIOWrapper(file, encoding, "surrogateescape") as text:
                    yield text
        except (OSError, UnicodeError, RecursionError) as error:
            raise FreesamError(f"cannot read {self.path}: {first_line(error)}") from error

    def files(self, suffixes: Container[str]) -> Iterator["Source"]:
        """Those in a folder and below it. A subfolder that cannot be listed is one that cannot be opened."""
        for name, _ in walk(self.path, lambda path: os.path.splitext(path)[1].lower() in suffixes):
            if not self.is_ignored(str(self.path / name)):
                yield Source(self.path / name, name)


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


class Feature(NamedTuple):
    """A prompt on the Earth, for whichever images it lies in."""

    prompt: Prompt  # its box, or its points, still have no coordinates
    crs: str
    points: tuple[tuple[float, float], ...]  # one for each of the prompt's points, or else all in its box


class Header(NamedTuple):
    key: str  # COCO's "info" or "licenses"; or "category", for a record with an integer "id" and a "name"
    value: Any


class Note(NamedTuple):
    message: str
    problem: bool = True  # or else a warning
    file: str = ""  # in a folder, the file that it is about
    kind: str = ""  # in COCO, what it is about: "image", "annotation" or "category"
    key: str | None = None  # and that record's id


Entry = Image | Row | Feature | Header | Note


def or_note(entries: Iterable[Entry], origin: str, **about: Any) -> Iterator[Entry]:
    """The entries, up to an error, which becomes a Note."""
    try:
        yield from entries
    except FreesamError as error:
        yield Note(f"{origin}: {error}", **about)
