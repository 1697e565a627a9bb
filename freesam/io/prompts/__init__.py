"""Streams entries from a prompt file, whose format is detected from its content. See docs/prompts.md."""

import re
from collections.abc import Iterator
from pathlib import Path

from freesam.errors import FreesamError, first_line
from freesam.io.prompts import json_files, tables, yolo
from freesam.io.prompts.entries import Entry
from freesam.io.prompts.values import open_text

FORMATS = (
    "coco",
    "coco-results",
    "yolo",
    "yolo-pose",
    "voc",
    "labelme",
    "label-studio",
    "roboflow",
    "createml",
    "grounded-sam",
    "csv",
    "jsonl",
)

_JSON = re.compile(r"((#|//|```).*\n\s*)*(\{|\[(?![A-Za-z]))")  # not a table's title, "[Boxes]"


def read_prompts(path: Path, format: str | None = None) -> Iterator[Entry]:
    """A bad prompt is a Note among the entries. A file that cannot be used at all raises FreesamError."""
    try:
        if path.is_dir():
            yield from yolo.read(path)
            return
        if path.exists() and not path.is_file():
            raise FreesamError(f"{path}: prompts cannot come from a pipe or a device: save them to a file")
        with open_text(path) as file:
            start = file.read(4096).lstrip()
        if not start:
            raise FreesamError(f"{path}: the prompt file is empty")
        yield from json_files.read(path) if _JSON.match(start) else tables.read(path)
    except (OSError, UnicodeError, RecursionError) as error:
        raise FreesamError(f"cannot read {path}: {first_line(error)}") from error
