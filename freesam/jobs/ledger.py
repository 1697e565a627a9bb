"""The record of a job's progress, kept in OUT/.freesam. docs/jobs.md specifies it.

Nothing in it depends on when or in how many runs the work was done.
"""

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from freesam.errors import FreesamError
from freesam.io.files import is_possible_name
from freesam.io.outputs.coco import is_part
from freesam.jobs.claim import Claim, Description
from freesam.jobs.records import FOLDER, Record, checksum_of, read_record
from freesam.jobs.report import log
from freesam.jobs.sources import Status, is_as_seen, is_source, status_of, with_source
from freesam.jobs.storing import Storage, refused, store_if_new
from freesam.jobs.work import Item, Outcome, Video

# The fields of a prompt that are part of a stamp, in this order.
_PROMPT_V1 = ("box", "points", "relative", "id", "category_id", "category", "score")


class Ledger:
    def __init__(
        self,
        output: Path,
        settings: Description,
        *,
        replace_existing: bool,
        overwrite: bool,
        prompts: Path | None = None,
    ) -> None:
        """See `Claim`, where `replace_existing` is `is_shared`.
        Nothing is created or deleted until there is a result."""
        self._storage = Storage(output)
        self.output, self.guard, self._records = output, self._storage.guard, self._storage.records
        self._settings = json.loads(json.dumps(settings))
        self.claim = Claim(
            output, self._settings, replace_existing, self._forget if overwrite else None, prompts
        )
        # The stamp and status of each item in progress, taken before it was read.
        self._started: dict[str, tuple[str | None, Status | None]] = {}
        self._resumes = (output / FOLDER).is_dir() and not overwrite
        if self._resumes:
            self.claim.take()

    def close(self) -> None:
        self.guard.close()
        self.claim.release()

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

    def _stamp(self, item: Item, status: Status | None) -> str:
        """Changes with the image's size or time (an array's pixels), its prompts or the settings."""
        if status is not None:
            image: Iterable[object] = status[1:3]
        else:
            assert item.pixels is not None
            image = item.pixels.shape, hashlib.sha256(item.pixels.data).hexdigest()
        prompts = item.prompts and [
            {name: getattr(prompt, name) for name in _PROMPT_V1} | {"origin": None} for prompt in item.prompts
        ]
        facts = item.file_name, item.page, item.size, *image, prompts, self._settings
        facts += (item.recipe,) if isinstance(item, Video) else ()
        if item.split is not None:  # a dataset links to the file
            facts += item.split, item.pixels is None and os.path.realpath(item.path)
        if item.masks is not None:
            facts += tuple(mask.record(hashlib.sha256(mask.runs.data).hexdigest()) for mask in item.masks)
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
            stamp = self._stamp(item, status)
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
        if not record.is_untouched(self.output):
            if wrong := [name for name in record.files if not record.matches(self.output, name)]:
                edited = [
                    name for name in wrong if name in record.written and not record.is_lost(self.output, name)
                ]
                return refused(item, self.guard.refusal(edited[0], recorded=True)) if edited else None
            self._renew(record, item, status)
        elif status and record.source_checksum and not is_as_seen(record, item.path, status):
            self._renew(record, item, status)
        return Outcome(item, record.summary, {}, record.part, tuple(record.errors), tuple(record.warnings))

    def _renew(self, record: Record, item: Item, status: Status | None) -> None:
        """Note that files were read and found unchanged, so that the next run need not read them."""
        with suppress(OSError):
            self._records.write(record if status is None else with_source(record, item.path, status))

    def foresee(self, item: Item, names: Iterable[str]) -> Outcome | None:
        """The failure that `commit` is bound for, if any, before long work on files that include `names`."""
        old = self._records.read(item.name)
        if old is None and self._records.path(item.name).exists():  # damaged: only the new files can tell
            return None
        old = old or Record()
        written = dict.fromkeys(old.written)
        try:
            if self._resumes and not self.claim.is_shared:
                self._storage.require_same_source(old, os.path.abspath(item.path))
            for name in written | dict.fromkeys(names):
                is_own = name in written and self.guard.may_delete(name, old)
                if os.path.lexists(self.output / name) and not is_own:
                    raise self.guard.refusal(name, recorded=name in written)
        except FreesamError as error:
            return refused(item, error)
        return None

    def commit(self, outcome: Outcome) -> Outcome:
        """Write an outcome's files, from any thread. Returns it, or a failure if they cannot be written."""
        started = self._started.pop(outcome.item.name)
        if outcome.summary is None or outcome.is_stored:
            return outcome
        self.claim.take()
        return self._storage.store(outcome, *started, is_shared=self.claim.is_shared)

    def delegate(self, item: Item) -> Callable[[Outcome], Outcome] | None:
        """A function by which another process can do the work of `commit`, which must still follow."""
        return partial(store_if_new, self.output, *self._started[item.name]) if self.claim.is_taken else None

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
        self.claim.take()
        path, draft = self.output / name, self.output / FOLDER / "whole.partial"
        try:
            with draft.open("wb") as file:
                file.writelines(piece.encode() for piece in pieces)
            checksums = {name: checksum_of(draft)}
            # No item has such a name.
            new = Record(f"/{name}", files={name: draft.stat().st_size}, checksums=checksums)
            old = self._records.read(new.name)
            is_current = old and old.checksums == checksums and old.matches(self.output, name)
            if not is_current and self._storage.reserve(new, is_shared=self.claim.is_shared).written:
                draft.replace(path)
        except OSError as error:
            error.filename = str(path)
            raise
        finally:
            draft.unlink(missing_ok=True)
        return path

    def earlier_names(self) -> Iterator[str]:
        """The names of the items that earlier runs wrote files for."""
        records = self._records if self._resumes else ()
        return (record.name for record in records if record.files and record.summary)
