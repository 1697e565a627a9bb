"""Telling whether an image file is the one that a record was made from, mostly without reading it."""

import os
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from freesam.jobs.records import Record, checksum_of

Status = list[int]  # a file's inode, size, modification time and change time


def status_of(path: Path) -> Status:
    status = path.stat()
    return [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]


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
    return checksum_of(Path(path))
