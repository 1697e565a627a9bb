"""The record of a job's progress, kept in OUT/.freesam. docs/jobs.md specifies it.

Nothing in it depends on when or in how many runs the work was done. An image's old files are deleted, then
its record is written, and then its new files. So wherever a job is killed, all that it wrote is on record.
"""

import errno
import hashlib
import json
import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from freesam import __version__
from freesam.errors import FreesamError, first_line
from freesam.io.files import atomic_write, is_possible_name
from freesam.io.outputs.coco import is_part
from freesam.jobs.guards import Guard
from freesam.jobs.records import FOLDER, Record, Records, checksum_of, read_record
from freesam.jobs.report import log
from freesam.jobs.sources import Status, is_source, status_of, with_source
from freesam.jobs.work import Item, Outcome

FORMAT_VERSION = 2
_PATIENCE = 5  # seconds
# The fields of a prompt that are part of a stamp, in this order.
_PROMPT_V1 = ("box", "points", "relative", "id", "category_id", "category", "score")
# What one name or subfolder can cause. Any other error, such as a full disk, ends the job.
_LOCAL_ERRORS = {
    *(errno.ENAMETOOLONG, errno.EINVAL, errno.EILSEQ, errno.EACCES, errno.EPERM),
    *(errno.EISDIR, errno.ENOTDIR, errno.EEXIST, errno.ENOENT, errno.ELOOP),
}

Description = dict[str, Any]  # a job's settings, as JSON


class Ledger:
    def __init__(
        self, output: Path, settings: Description, *, replace_existing: bool, overwrite: bool
    ) -> None:
        """With `replace_existing`, runs with any settings may write to one folder, each replacing its images'
        results. Nothing is created or deleted until there is a result."""
        self.output, self.guard, self.version = output, Guard(output), FORMAT_VERSION
        self._home, self._records = output / FOLDER, Records(output)
        self._settings = json.loads(json.dumps(settings))
        self._replace_existing, self._overwrite = replace_existing, overwrite
        self._lock = FileLock(
            self._home / "lock", timeout=_PATIENCE if replace_existing else 0, thread_local=False
        )
        self._opening, self._is_open = threading.Lock(), False
        # The stamp and status of each item in progress, taken before it was read.
        self._started: dict[str, tuple[str | None, Status | None]] = {}
        self._resumes = self._home.is_dir() and not overwrite
        if self._resumes:
            self.open()

    def open(self) -> None:
        with self._opening:
            if self._is_open:
                return
            self._home.mkdir(parents=True, exist_ok=True)
            try:
                self._lock.acquire()
            except Timeout:
                raise FreesamError(f"another job is writing to {self.output}") from None
            try:
                self._claim()
                self._is_open = True
            finally:
                if self._replace_existing or not self._is_open:  # such runs may also run side by side
                    self._lock.release()

    def close(self) -> None:
        self.guard.close()
        self._lock.release()

    def _claim(self) -> None:
        path = self._home / "job.json"
        match _read_json(path):
            case {"version": int(version)} if version > FORMAT_VERSION:
                found = f"{self.output} holds a job of format version {version}"
                raise FreesamError(
                    f"{found}, and freesam {__version__} reads up to {FORMAT_VERSION}: upgrade it"
                )
            case _ if self._overwrite:
                self._forget()
            case {"version": 1 | 2 as version, "casual": bool(casual), "settings": dict(settings)}:
                self.version = version
                if not (self._replace_existing and casual):
                    self._require_same(settings)
                    self._replace_existing = False
            case _ if path.exists():
                raise FreesamError(f"{path} is damaged: delete it to resume, or start again with --overwrite")
        job = {"version": self.version, "casual": self._replace_existing, "settings": self._settings}
        with atomic_write(path, resumable=True) as file:
            file.write_bytes(json.dumps(job, indent=1).encode())

    def _require_same(self, earlier: Description) -> None:
        for name in {**earlier, **self._settings}:
            if (was := earlier.get(name)) != (now := self._settings.get(name)):
                raise FreesamError(
                    f"{self.output} holds a job with other settings ({name} was {json.dumps(was)}, and is "
                    f"now {json.dumps(now)}): choose another output folder, or replace it with --overwrite"
                )

    def _forget(self) -> None:
        count, first = 0, ""
        for path in self._records.paths():
            for name in self.guard.discard(read_record(path) or Record()):
                count, first = count + 1, min(first or name, name)
            with suppress(OSError):
                path.unlink()
        if count:
            kept = f"{self.output / first}" + f" and {count - 1} more" * (count > 1)
            log.warning("kept %s: --overwrite deletes no input, and no result that has been changed", kept)

    def _stamp(self, item: Item) -> str:
        """Changes with the image's size or time (an array's pixels), its prompts or the settings."""
        if item.pixels is None:
            image: Iterable[object] = status_of(item.path)[1:3]
        else:
            image = item.pixels.shape, hashlib.sha256(item.pixels.data).hexdigest()
        prompts = item.prompts and [
            {name: getattr(prompt, name) for name in _PROMPT_V1} | {"origin": None} for prompt in item.prompts
        ]
        facts = item.file_name, item.page, item.size, *image, prompts, self._settings
        return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:32]

    def recall(self, item: Item) -> Outcome | None:
        """The item's outcome, without its files, unless it needs the model.

        That is an earlier run's outcome, or a failure if the item cannot be stored.
        """
        if not is_possible_name(str(item.path)):
            return Outcome(item, errors=(f"{str(item.path)!r} cannot be a file's name",))
        stamp = status = None
        with suppress(OSError):  # reading the image will report it
            status = status_of(item.path) if item.pixels is None else None
            stamp = self._stamp(item)
        record = self._records.read(item.name) if self._resumes and stamp else None
        if record and record.stamp == stamp and (outcome := self._earlier_outcome(item, record, status)):
            return outcome
        self._started[item.name] = stamp, status
        return None

    def _earlier_outcome(self, item: Item, record: Record, status: Status | None) -> Outcome | None:
        if status is not None and not is_source(record, item.path, status):
            return None
        if self._settings["format"] == "coco" and not record.source_checksum and not is_part(record.part):
            return None
        if wrong := [
            name for name in record.files if not record.matches(self.output, name, trust_times=True)
        ]:
            for name in wrong:
                if name not in record.found and not record.is_lost(self.output, name):
                    return _failure(item, self.guard.refusal(name, recorded=True))
            return None
        # Note what had to be read to be sure, so that the next run need not read it.
        current = record
        if status and record.source_checksum:
            current = replace(record, source=os.path.abspath(item.path), source_status=status)
        if current != record or record.has_newer_files(self.output):
            with suppress(OSError):
                self._records.write(current)
        return Outcome(item, record.summary, {}, record.part, tuple(record.errors), tuple(record.warnings))

    def commit(self, outcome: Outcome) -> Outcome:
        """Write an outcome's files, from any thread. Returns it, or a failure if they cannot be written."""
        item, files = outcome.item, outcome.files
        stamp, status = self._started.pop(item.name)
        if outcome.summary is None:
            return outcome
        self.open()
        record = Record(
            item.name,
            stamp=stamp,
            files={name: len(content) for name, content in files.items()},
            checksums={name: hashlib.sha256(content).hexdigest() for name, content in files.items()},
            summary=outcome.summary,
            part=outcome.part,
            errors=list(outcome.errors),
            warnings=list(outcome.warnings),
        )
        try:
            self._store(record if status is None else with_source(record, item.path, status), files)
        except FreesamError as error:
            return _failure(item, error)
        except OSError as error:
            if error.errno not in _LOCAL_ERRORS:
                raise
            return _failure(item, f"cannot write {error.filename}: {first_line(error)}")
        return replace(outcome, files=dict.fromkeys(files, b""))

    def _store(self, record: Record, files: dict[str, bytes]) -> None:
        record = self._reserve(record)
        try:
            for name in record.written:
                with atomic_write(self.output / name, resumable=True) as file:
                    file.write_bytes(files[name])
        except OSError:
            self.guard.discard(record)
            self._records.path(record.name).unlink()
            raise
        os.utime(self._records.path(record.name))  # from now on, a newer file is suspect

    def require_free(self, names: Iterable[str]) -> None:
        """Fail now if `store_whole` is sure to fail at the end."""
        for name in names:
            # A file of unknown size may yet prove to be what this run writes.
            record = self._records.before(Record(f"/{name}", files={name: None}))
            recorded = name in record.written
            if recorded and (record.files[name] is None or self.guard.may_delete(name, record)):
                continue
            if os.path.lexists(self.output / name):
                raise self.guard.refusal(name, recorded=recorded)

    def store_whole(self, name: str, pieces: Iterable[str]) -> Path:
        """Write a file that the whole job makes."""
        self.open()
        path, partial = self.output / name, self._home / "whole.partial"
        try:
            with partial.open("wb") as file:
                file.writelines(piece.encode() for piece in pieces)
            sizes, checksums = {name: partial.stat().st_size}, {name: checksum_of(partial)}
            new = Record(f"/{name}", files=sizes, checksums=checksums)  # no item has such a name
            old = self._records.read(new.name)
            is_current = old and old.checksums == checksums and old.matches(self.output, name)
            if not is_current and self._reserve(new).written:
                partial.replace(path)
        except OSError as error:
            error.filename = str(path)
            raise
        finally:
            partial.unlink(missing_ok=True)
        return path

    def earlier_names(self) -> Iterator[str]:
        """The names of the items that earlier runs wrote files for."""
        records = self._records if self._resumes else ()
        return (record.name for record in records if record.files and record.summary)

    def _reserve(self, new: Record) -> Record:
        """Delete the files that its name had before, and record that this job is about to write its own."""
        old = self._records.before(new)
        is_another = os.path.exists(old.source) and not (
            os.path.exists(new.source) and os.path.samefile(old.source, new.source)
        )
        if old.files and is_another and not self._replace_existing:
            result = self.output / list(old.files)[-1]
            raise FreesamError(f"{result} is a result of {old.source}; choose another output folder")
        new = replace(new, found=self.guard.make_room(old, new))
        self._records.write(new)
        return new


def _failure(item: Item, cause: object) -> Outcome:
    return Outcome(item, errors=(f"{item.path}: {cause}",))


def _read_json(path: Path) -> object:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return None
