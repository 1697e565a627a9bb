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
    partial = _partial(path)
    try:
        with partial.open("xb") as file:
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """`atomic_write` for a writer that wants a name. The file is on the disk before it replaces another."""
    partial = _partial(path)
    partial.touch(exist_ok=False)
    try:
        mode = partial.stat().st_mode
        yield partial
        if partial.stat().st_mode != mode:  # the writer put a private temporary file in its place
            partial.chmod(mode)
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def require_writable(path: Path) -> None:
    """Refuse a file name that could not be written, before the work that fills it."""
    if os.path.exists(path) and not os.path.isfile(path):
        raise FreesamError(f"cannot write {path}: it is a folder or a special file")
    if not os.path.isdir(path.parent) or not os.access(path.parent, os.W_OK):
        raise FreesamError(f"cannot write {path}: {path.parent} is not a writable folder")


def _partial(path: Path) -> Path:
    return path.with_name(f".{uuid.uuid4().hex}.partial")
