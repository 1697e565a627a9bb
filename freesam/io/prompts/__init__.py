"""Streams entries from a prompt file or folder, in one of the named formats. See docs/prompts.md."""

from collections.abc import Iterator

from freesam.io.prompts import folders, formats
from freesam.io.prompts.entries import Entry, Source

FORMATS = tuple(formats.READERS)


def read_prompts(source: Source, format: str | None = None) -> Iterator[Entry]:
    """A bad prompt is a Note among the entries. A file that cannot be used at all raises FreesamError."""
    if source.path.is_dir():
        return folders.read(source, format)
    return formats.READERS[format or formats.detect(source)](source)
