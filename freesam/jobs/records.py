"""What a job wrote for each image, as docs/jobs.md specifies it, and whether a file is still that."""

import hashlib
import json
import os
import posixpath
import stat
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePath
from typing import Any

from freesam.io.files import atomic_write
from freesam.io.outputs.coco import ANNOTATIONS, has_merged_layout

FOLDER = ".freesam"
LINK = "link:"  # with its target, in place of a symbolic link's checksum
# The most that writing a file is taken to last, where only its time shows whether it was changed afterwards.
_WRITING_NS, _WRITING_NS_PER_BYTE = 250_000_000, 2000


@dataclass(frozen=True)
class Record:
    name: str = ""
    source: str = ""
    source_checksum: str | None = None
    source_status: list[int] | None = None
    stamp: str | None = None
    files: dict[str, int | None] = field(default_factory=dict)  # their sizes, in writing order
    checksums: dict[str, str] = field(default_factory=dict)
    found: list[str] = field(default_factory=list)  # files that were there already, with the right bytes
    summary: str = ""
    part: str = ""
    errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    time: int = 0  # when the record's own file was modified; not stored in it

    @property
    def written(self) -> list[str]:
        return [name for name in self.files if name not in self.found]

    def is_link(self, name: str) -> bool:
        return self.checksums.get(name, "").startswith(LINK)

    def is_untouched(self, output: Path) -> bool:
        """Whether every file has its size and is no newer than the record, which spares reading it."""
        for name, size in self.files.items():
            if self.is_link(name):
                if self.matches(output, name):
                    continue
                return False
            try:
                status = os.stat(os.path.join(output, name))
            except (OSError, ValueError):
                return False
            is_newer = max(status.st_mtime_ns, status.st_ctime_ns) > self.time
            if status.st_size != size or (is_newer and name in self.checksums):
                return False
        return True

    def matches(self, output: Path, name: str) -> bool:
        """Whether the file has the recorded bytes, as far as the record can tell."""
        path, size = output / name, self.files[name]
        try:
            if self.is_link(name):
                return LINK + os.readlink(path) == self.checksums[name]
            status = path.stat()
            if not stat.S_ISREG(status.st_mode) or size not in (None, status.st_size):
                return False
            if size is None:
                return self._is_from_then(path, status)
            return name not in self.checksums or checksum_of(path) == self.checksums[name]
        except (OSError, ValueError):
            return False

    def is_lost(self, output: Path, name: str) -> bool:
        """Whether the file is missing, or empty as after a power cut. A user may empty YOLO labels too."""
        try:
            status = (output / name).lstat()
        except (OSError, ValueError):
            return True
        is_empty = stat.S_ISREG(status.st_mode) and not status.st_size
        return is_empty and not (name.endswith(".txt") and status.st_mtime_ns > self.time)

    def _is_from_then(self, path: Path, status: os.stat_result) -> bool:
        """Version 1 noted only a name before writing a file, and never more for a file of the whole job."""
        delay, most = status.st_mtime_ns - self.time, _WRITING_NS + _WRITING_NS_PER_BYTE * status.st_size
        if self.name == f"/{ANNOTATIONS}":
            return delay <= most and has_merged_layout(path)
        # An interrupted image may still have its older result. An older classes.txt came from elsewhere.
        return (abs(delay) if self.name.startswith("/") else delay) <= most


class Records:
    """The records of one output folder. A damaged one reads as absent."""

    def __init__(self, output: Path) -> None:
        self._folder, self._inside = output / FOLDER / "done", os.path.join(os.path.realpath(output), "")

    def __iter__(self) -> Iterator[Record]:
        return filter(None, map(read_record, self.paths()))

    def paths(self) -> Iterator[Path]:
        return self._folder.glob("*/*.json")

    def path(self, name: str) -> Path:
        key = hashlib.sha256(os.fsencode(name)).hexdigest()[:32]
        return self._folder / key[:2] / f"{key[2:]}.json"

    def read(self, name: str) -> Record | None:
        return read_record(self.path(name))

    def is_result(self, path: str) -> bool:
        """Whether a record says that the job wrote this file."""
        if not (real := os.path.realpath(path)).startswith(self._inside):
            return False
        name = real.removeprefix(self._inside).replace(os.sep, "/")
        owners = posixpath.splitext(name)[0], posixpath.dirname(name), f"/{name}", PurePath(name).stem
        return any(name in record.written for record in map(self.read, owners) if record)

    def before(self, new: Record) -> Record:
        """The record that `new` replaces. A damaged one is taken to have listed the same files."""
        try:
            time = self.path(new.name).stat().st_mtime_ns
        except OSError:
            return Record()
        return self.read(new.name) or replace(new, time=time)

    def write(self, record: Record) -> None:
        fields = {key: value for key, value in vars(record).items() if key != "time"}
        with atomic_write(self.path(record.name), resumable=True) as file:
            file.write_bytes(json.dumps(fields | {"crc32": _crc32(fields)}).encode())


def checksum_of(path: Path) -> str:
    with path.open("rb", buffering=0) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_record(path: Path) -> Record | None:
    try:
        with path.open("rb") as file:
            fields, time = json.load(file), os.fstat(file.fileno()).st_mtime_ns
        is_sound = fields.pop("crc32") == _crc32(fields) if "crc32" in fields else _is_version_1(fields)
        record = Record(**fields, time=time)
        leads_out = any(PurePath(name).anchor or ".." in PurePath(name).parts for name in record.files)
    except (OSError, ValueError, TypeError, LookupError, AttributeError, RecursionError):
        return None
    return record if is_sound and not leads_out else None


def _crc32(fields: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(fields).encode())


def _is_version_1(fields: dict[str, Any]) -> bool:
    """Such a record has no checksum of its own, so only its types can be checked."""
    texts = [fields.get("name", "")]
    if fields.keys() - {"name", "files"}:
        texts += [fields[key] for key in ("source", "summary", "part")]
        texts += fields["errors"] + fields["warnings"]
    sizes = fields["files"].values()
    return all(isinstance(text, str) for text in texts) and all(isinstance(n, int | None) for n in sizes)
