"""The cache folder: int8 conversions, and their checkpoints' digests, to avoid hashing them again."""

import contextlib
import hashlib
import json
import os
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import platformdirs

from freesam.checkpoints.converted import FORMAT_VERSION
from freesam.errors import FreesamError, first_line
from freesam.io.files import atomic_write

T = TypeVar("T")

RECIPE = 1
"""Increase this whenever a checkpoint would convert to different values, to invalidate older entries."""

# Some disks store times in steps of 2 s, so a second write this soon might not change them.
_SETTLED_NS = 2 * 10**9


def cache_folder() -> Path | None:
    """Where the cache is, or None if it is turned off or the user has no home."""
    if chosen := os.environ.get("FREESAM_CACHE"):
        return None if chosen.lower() in ("off", "0") else Path(os.path.expanduser(chosen))
    with contextlib.suppress(RuntimeError):  # no home
        folder = platformdirs.user_cache_path("freesam", appauthor=False, opinion=False)
        return folder if folder.is_absolute() else None
    return None


def file_stamp(path: Path) -> list[int] | None:
    """Changes when the file does; None if it is missing. Includes ctime, which no program can set back."""
    try:
        status = path.stat()
    except OSError:
        return None
    return [status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns]


def digest(path: Path) -> str:
    """The file's SHA-256, computed only if the file is new to the cache or has changed."""
    folder, path = cache_folder(), path.resolve()
    stamp, started = file_stamp(path), time.time_ns()
    name = f"{hashlib.sha256(os.fsencode(path)).hexdigest()[:32]}.json"
    note = None if folder is None else folder / "sources" / name
    if note is not None and (known := _read_note(note)) and known[1] == stamp:
        return known[2]
    try:
        with path.open("rb") as source:
            sha256 = hashlib.file_digest(source, "sha256").hexdigest()
    except OSError as error:
        raise FreesamError(f"{path}: cannot read the checkpoint: {first_line(error)}") from error
    if note is not None and stamp is not None:
        trusted = stamp if started - stamp[-1] >= _SETTLED_NS else None
        with contextlib.suppress(OSError):
            note.parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(note) as file:
                file.write_bytes(json.dumps({"path": str(path), "stamp": trusted, "sha256": sha256}).encode())
    return sha256


def seen_at(sha256: str) -> list[Path]:
    """The files that had this digest when they were last hashed."""
    folder = cache_folder()
    notes = [] if folder is None else map(_read_note, sorted(folder.glob("sources/*.json")))
    return [note[0] for note in notes if note and note[2] == sha256]


def cached(
    sha256: str, *, read: Callable[[Path], T], build: Callable[[], T], write: Callable[[T, Path], None]
) -> T:
    """The conversion of the source with this digest, built by only one of the processes that want it.

    `read` and `write` raise FreesamError if they fail. A cache failure only causes a warning.
    """
    folder = cache_folder()
    if folder is None:
        return build()
    entry = folder / "models" / f"{sha256[:32]}-recipe{RECIPE}-format{FORMAT_VERSION}" / "int8.safetensors"
    if (tried := file_stamp(entry)) and (model := _try_reading(entry, read)) is not None:
        return model
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(_locked(entry.parent))
        except (OSError, NotImplementedError) as error:  # the latter: a file system without locks
            _warn_not_cached(f"cannot write to {folder}: {first_line(error)}")
            return build()
        if file_stamp(entry) not in (None, tried) and (model := _try_reading(entry, read)) is not None:
            return model
        model = build()
        try:
            write(model, entry)
        except FreesamError as error:
            _warn_not_cached(str(error))
        return model


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    from filelock import FileLock  # imported late: a cache hit does not need it

    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        for partial in folder.glob(".*"):  # left by a process that was killed while it wrote
            with contextlib.suppress(OSError):
                partial.unlink()
        yield


def _try_reading(entry: Path, read: Callable[[Path], T]) -> T | None:
    try:
        return read(entry)
    except FreesamError as error:
        warnings.warn(f"converting again, as the cached conversion is unusable: {error}", stacklevel=2)
        return None


def _warn_not_cached(reason: str) -> None:
    advice = "set FREESAM_CACHE to another folder, or to off"
    warnings.warn(f"the conversion is not cached ({reason}): {advice}", stacklevel=2)


def _read_note(note: Path) -> tuple[Path, object, str] | None:
    try:
        fields = json.loads(note.read_bytes())
        sha256 = bytes.fromhex(fields["sha256"]).hex()
        return (Path(fields["path"]), fields["stamp"], sha256) if len(sha256) == 64 else None
    except (OSError, KeyError, TypeError, ValueError):
        return None
