"""Telling whether an input is the one that a record was made from, mostly without reading it."""

import hashlib
import os
import stat
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from freesam.io.video.folders import frame_names
from freesam.jobs.records import Record, checksum_of

Status = list[int]  # a file's inode, size, modification time and change time


def files_of(path: Path) -> list[Path]:
    """A folder's frames, or else the file itself."""
    return [path / name for name in frame_names(path)] if os.path.isdir(path) else [path]


def status_of(path: Path) -> Status:
    """A folder has the total size of its frames, and their latest times."""
    status = path.stat()
    if not stat.S_ISDIR(status.st_mode):
        return [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    size, modified, changed = 0, 0, status.st_ctime_ns
    for frame in map(os.stat, files_of(path)):
        size += frame.st_size
        modified, changed = max(modified, frame.st_mtime_ns), max(changed, frame.st_ctime_ns)
    return [status.st_ino, size, modified, changed]


def with_source(record: Record, path: Path, status: Status) -> Record:
    """The record of an image that had `status` before it was read. Unstamped if it has changed since."""
    source = os.path.abspath(path)
    try:
        checksum = _checksum(source, *status)
        if status_of(path)[1:] == status[1:]:  # some file systems do not keep an inode's number
            return replace(record, source=source, source_checksum=checksum, source_status=status)
    except OSError:
        pass
    return replace(record, source=source, stamp=None)


def is_as_seen(record: Record, path: Path, status: Status) -> bool:
    return (record.source, record.source_status) == (os.path.abspath(path), status)


def is_source(record: Record, path: Path, status: Status) -> bool:
    """For a file whose name, size and modification time are the recorded ones."""
    source = os.path.abspath(path)
    try:
        if record.source_checksum is not None:
            return is_as_seen(record, path, status) or _checksum(source, *status) == record.source_checksum
        # Version 1 has no checksum, so only the recorded file can tell, if it is still there.
        other = Path(record.source)
        if not os.path.isfile(other) or other.samefile(path):
            return True
        return _checksum(record.source, *status_of(other)) == _checksum(source, *status)
    except OSError:
        return False


@lru_cache(maxsize=64)
def _checksum(path: str, *status: int) -> str:
    """Cached, so that a file of many pages is read once."""
    if not os.path.isdir(path):
        return checksum_of(Path(path))
    digest = hashlib.sha256()
    for frame in files_of(Path(path)):
        digest.update(os.fsencode(f"{frame.name}/{checksum_of(frame) if frame.is_file() else ''}"))
    return digest.hexdigest()
