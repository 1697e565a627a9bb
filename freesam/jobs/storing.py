"""Putting an item's files on the disk, and on record.

An image's old files are deleted, then its record is written, and then its new files. So wherever a job is
killed, all that it wrote is on record.
"""

import errno
import hashlib
import os
import shutil
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from freesam.errors import FreesamError, first_line
from freesam.io.files import atomic_write
from freesam.jobs.guards import Guard
from freesam.jobs.records import LINK, Record, Records
from freesam.jobs.sources import Status, with_source
from freesam.jobs.work import Content, Item, Link, Outcome, Staged

# What one name or subfolder can cause. Any other error, such as a full disk, ends the job.
_LOCAL_ERRORS = {
    *(errno.ENAMETOOLONG, errno.EINVAL, errno.EILSEQ, errno.EACCES, errno.EPERM),
    *(errno.EISDIR, errno.ENOTDIR, errno.EEXIST, errno.ENOENT, errno.ELOOP),
}


class Storage:
    def __init__(self, output: Path) -> None:
        self.output, self.guard, self.records = output, Guard(output), Records(output)

    def store(
        self, outcome: Outcome, stamp: str | None, status: Status | None, *, is_shared: bool
    ) -> Outcome:
        """Returns the outcome without its files' content, or a failure if they cannot be written."""
        item, files = outcome.item, outcome.files
        record = Record(
            item.name,
            stamp=stamp,
            files={name: _size(content) for name, content in files.items()},
            checksums={name: _checksum(content) for name, content in files.items()},
            summary=outcome.summary or "",
            part=outcome.part,
            errors=list(outcome.errors),
            warnings=list(outcome.warnings),
        )
        try:
            record = record if status is None else with_source(record, item.path, status)
            self._write(self.reserve(record, is_shared=is_shared), files)
        except FreesamError as error:
            return refused(item, error)
        except OSError as error:
            if error.errno not in _LOCAL_ERRORS:
                raise
            return refused(item, f"cannot write {error.filename}: {first_line(error)}")
        return replace(outcome, files=dict.fromkeys(files, b""), is_stored=True)

    def reserve(self, new: Record, *, is_shared: bool) -> Record:
        """Delete the files that its name had before, and record that this job is about to write its own."""
        old = self.records.before(new)
        if not is_shared:
            self.require_same_source(old, new.source)
        new = replace(new, found=self.guard.make_room(old, new))
        self.records.write(new)
        return new

    def require_same_source(self, old: Record, source: str) -> None:
        if old.files and _is_another(old.source, source):
            result = self.output / list(old.files)[-1]
            raise FreesamError(f"{result} is a result of {old.source}; choose another output folder")

    def _write(self, record: Record, files: Mapping[str, Content]) -> None:
        try:
            for name in record.written:
                with atomic_write(self.output / name, resumable=True) as file:
                    if isinstance(content := files[name], Staged):
                        shutil.move(content.path, file)
                    elif isinstance(content, Link):
                        file.unlink(missing_ok=True)
                        file.symlink_to(content.target)
                    else:
                        file.write_bytes(content)
        except OSError:
            self.guard.discard(record)
            self.records.path(record.name).unlink()
            raise
        if record.files:
            os.utime(self.records.path(record.name))  # from now on, a newer file is suspect


def store_if_new(output: Path, stamp: str | None, status: Status | None, outcome: Outcome) -> Outcome:
    """For a helper process. It does not know the job's inputs, so it leaves earlier results to the ledger."""
    storage = Storage(output)
    if outcome.summary is None or os.path.lexists(storage.records.path(outcome.item.name)):
        return outcome
    with closing(storage.guard):
        return storage.store(outcome, stamp, status, is_shared=False)


def refused(item: Item, cause: object) -> Outcome:
    return Outcome(item, errors=(f"{item.path}: {cause}",))


def _size(content: Content) -> int:
    return len(content) if isinstance(content, bytes) else content.size if isinstance(content, Staged) else 0


def _checksum(content: Content) -> str:
    if isinstance(content, Link):
        return LINK + content.target
    return content.checksum if isinstance(content, Staged) else hashlib.sha256(content).hexdigest()


def _is_another(old: str, new: str) -> bool:
    return os.path.exists(old) and not (os.path.exists(new) and os.path.samefile(old, new))
