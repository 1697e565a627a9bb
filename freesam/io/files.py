"""Finding input files, naming their outputs, and writing a file all at once."""

import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import BinaryIO

from freesam.errors import FreesamError

_IMAGE_SUFFIXES = {".bmp", ".gif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"}


def find_images(inputs: Iterable[str | os.PathLike[str]]) -> list[Path]:
    """The paths given, once each, with a folder replaced by the images directly inside it, sorted."""
    found: dict[str, Path] = {}
    for path in map(Path, inputs):
        files = [path]
        if os.path.isdir(path):
            files = sorted(file for file in path.glob("[!.]*") if file.suffix.lower() in _IMAGE_SUFFIXES)
            if not files:
                raise FreesamError(f"{path}: the folder holds no images")
        for file in files:
            found.setdefault(os.path.abspath(file), file)
    return list(found.values())


def output_names(paths: Iterable[Path]) -> list[str]:
    """A folder name for each path: its stem, or `stem-2`, `stem-3`, ... if an earlier path has it."""
    stems = [path.stem if path.stem.strip(".") else "image" for path in paths]
    # Compared without case, as macOS and Windows compare file names.
    reserved = {stem.casefold() for stem in stems}
    seen: set[str] = set()
    names = []
    for stem in stems:
        name = stem
        if stem.casefold() in seen:
            name = next(f"{stem}-{n}" for n in count(2) if f"{stem}-{n}".casefold() not in reserved)
            reserved.add(name.casefold())
        seen.add(name.casefold())
        names.append(name)
    return names


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """A binary file that appears at `path` whole, or not at all."""
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
