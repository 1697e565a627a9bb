"""Finding input files, and writing files atomically."""

import hashlib
import logging
import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from freesam.errors import FreesamError

_log = logging.getLogger("freesam")


def find_images(inputs: Iterable[str | os.PathLike[str]]) -> list[Path]:
    """The paths given, once each, with a folder replaced by the images directly inside it, sorted."""
    found: dict[str, Path] = {}
    for path in map(Path, inputs):
        for file in _images_in(path) if os.path.isdir(path) else [path]:
            found.setdefault(os.path.abspath(file), file)
    return list(found.values())


def _images_in(folder: Path) -> list[Path]:
    groups: dict[str | None, list[Path]] = {}
    for path in sorted(folder.glob("*")):
        if is_image_name(path.name):
            groups.setdefault(reason_to_leave_out(path.name), []).append(path)
    notes = [left_out(len(paths), reason, paths[0]) for reason, paths in groups.items() if reason]
    if None not in groups:
        raise no_images(folder, notes)
    for note in notes:
        _log.warning("%s", note)
    return groups[None]


def is_image_name(name: str) -> bool:
    """macOS keeps the metadata of `a.jpg` in `._a.jpg`."""
    from freesam.io.images.suffixes import looks_like_image  # not at the top: --help imports no decoders

    return looks_like_image(name) and not name.startswith("._")


def reason_to_leave_out(inside: str) -> str | None:
    """Why a folder does not stand for the image at this path inside it."""
    from freesam.io.images.suffixes import readable_suffixes

    if "/." in f"/{inside}":
        return "for being hidden"
    if os.path.splitext(inside)[1].lower() not in readable_suffixes():
        return "in a format that freesam does not read"
    return None


def left_out(count: int, reason: str, first: object) -> str:
    return f"left out {count} image{'s' * (count > 1)} {reason}: {first}{' and others' * (count > 1)}"


def no_images(folder: Path, notes: Iterable[str]) -> FreesamError:
    return FreesamError("; ".join([f"{folder}: the folder holds no images", *notes]))


def is_possible_name(name: str) -> bool:
    """Whether the system can be asked for such a path. The file system may still refuse it."""
    try:
        return b"\0" not in os.fsencode(name)
    except UnicodeError:
        return False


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
