"""Finding input files, and writing files atomically."""

import hashlib
import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from freesam.errors import FreesamError

IMAGE_SUFFIXES = set(".avif .bmp .gif .heic .heif .jpeg .jpg .png .tif .tiff .webp".split())  # noqa: SIM905


def find_images(inputs: Iterable[str | os.PathLike[str]]) -> list[Path]:
    """The paths given, once each, with a folder replaced by the images directly inside it, sorted."""
    found: dict[str, Path] = {}
    for path in map(Path, inputs):
        files = [path]
        if os.path.isdir(path):
            files = sorted(file for file in path.glob("[!.]*") if file.suffix.lower() in IMAGE_SUFFIXES)
            if not files:
                raise FreesamError(f"{path}: the folder holds no images")
        for file in files:
            found.setdefault(os.path.abspath(file), file)
    return list(found.values())


@contextmanager
def atomic_write(path: Path, *, resumable: bool = False) -> Iterator[Path]:
    """Yields a temporary file, which replaces `path` only if the write succeeds.

    resumable: for a job, which is the only writer of `path` and can redo it. Creates missing folders, skips
        the fsync, and reuses the temporary file of a writer that was killed.
    """
    partial = partial_of(path) if resumable else path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        if resumable:
            if not os.path.isdir(path.parent):
                path.parent.mkdir(parents=True, exist_ok=True)
            yield partial
        else:
            partial.touch(exist_ok=False)
            mode = partial.stat().st_mode
            yield partial
            if partial.stat().st_mode != mode:  # the writer put a private temporary file in its place
                partial.chmod(mode)
            with partial.open("r+b") as file:
                os.fsync(file.fileno())
        partial.replace(path)
    except BaseException as error:
        with suppress(OSError):
            partial.unlink()
        if isinstance(error, OSError):
            error.filename = str(path)
        raise


def partial_of(path: Path) -> Path:
    return path.with_name(f".{hashlib.sha256(os.fsencode(path.name)).hexdigest()[:32]}.partial")


def require_writable(path: Path) -> None:
    """Reject an unwritable path early, before the work that produces its content."""
    if os.path.exists(path) and not os.path.isfile(path):
        raise FreesamError(f"cannot write {path}: it is a folder or a special file")
    if not os.path.isdir(path.parent) or not os.access(path.parent, os.W_OK):
        raise FreesamError(f"cannot write {path}: {path.parent} is not a writable folder")
