"""Streams entries from a prompt file or folder, in one of the named formats. See docs/prompts.md."""

from collections.abc import Iterator
from pathlib import Path

from freesam.errors import FreesamError, first_line
from freesam.io.prompts import folders, formats
from freesam.io.prompts.entries import Entry, Source

FORMATS = tuple(formats.READERS)


def read_prompts(path: Path, format: str | None = None) -> Iterator[Entry]:
    """A bad prompt is a Note among the entries. A file that cannot be used at all raises FreesamError."""
    try:
        if path.is_dir():
            yield from folders.read(path, format)
        elif path.exists() and not path.is_file():
            raise FreesamError(f"{path}: prompts cannot come from a pipe or a device: save them to a file")
        else:
            source = Source(path, path.name)
            yield from formats.READERS[format or formats.detect(source)](source)
    except (OSError, UnicodeError, RecursionError) as error:
        raise FreesamError(f"cannot read {path}: {first_line(error)}") from error
