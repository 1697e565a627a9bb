"""Which files a job may delete: those that it wrote, that are unchanged, and that are not its inputs."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from freesam.errors import FreesamError
from freesam.io.files import partial_of
from freesam.io.scratch import Scratch, decode, encode
from freesam.jobs.inputs.index import folded
from freesam.jobs.records import Record

_ADVICE = "choose another output folder"


class Guard:
    """May be used from any thread."""

    def __init__(self, output: Path) -> None:
        self._output, self._lock = output, threading.Lock()
        self._inputs: Scratch | None = None
        self.list_inputs: Callable[[], Iterable[Path]] = tuple  # called only if a file is to be deleted

    def close(self) -> None:
        if self._inputs is not None:
            self._inputs.close()

    def make_room(self, old: Record, new: Record) -> list[str]:
        """Delete the files of `old`, so that those of `new` can be written; or raise, and delete nothing.

        Returns the files of `new` that hold its bytes already, and that are not the job's to delete.
        """
        output, written = self._output, dict.fromkeys(old.written)
        for folder in {parent for name in new.files for parent in Path(name).parents}:
            if os.path.lexists(output / folder) and not os.path.isdir(output / folder):
                raise FreesamError(f"{output / folder} is a file, where a folder is needed")
        found = []
        for name in written | new.files:
            if not os.path.lexists(output / name) or (name in written and self.may_delete(name, old, new)):
                continue
            if name not in new.files or not new.matches(output, name):
                raise self.refusal(name, recorded=name in written)
            found.append(name)
        for name in reversed(written):
            if name not in found:
                self._delete(name)
        return found

    def discard(self, record: Record) -> list[str]:
        """Delete those of its files that may be deleted, and the folders left empty. Returns the others."""
        for name in reversed(record.written):
            if self.may_delete(name, record):
                with suppress(OSError):
                    self._delete(name)
        for folder in {(self._output / name).parent for name in record.written}:
            with suppress(OSError):  # it holds something else
                os.removedirs(folder)
        return [name for name in record.written if os.path.lexists(self._output / name)]

    def may_delete(self, name: str, *records: Record) -> bool:
        """Whether the file is the job's own, as one of the records describes it. The first one lists it."""
        output, path = self._output, self._output / name
        is_unchanged = records[0].is_lost(output, name) or any(
            name in record.files and record.matches(output, name) for record in records
        )
        is_users_link = os.path.islink(path) and not any(record.is_link(name) for record in records)
        return is_unchanged and not is_users_link and not self._is_input(path)

    def refusal(self, name: str, *, recorded: bool) -> FreesamError:
        path = self._output / name
        if not recorded:
            return FreesamError(f"{path} is not from an earlier run on record; move it away, or {_ADVICE}")
        if self._is_input(path):
            return FreesamError(
                f"{path} is an input of the job, which its own masks would replace; {_ADVICE}"
            )
        return FreesamError(
            f"{path} has changed since the job wrote it, and is kept; move it to get a new one"
        )

    def _delete(self, name: str) -> None:
        for path in (self._output / name, partial_of(self._output / name)):
            if os.path.lexists(path):
                path.unlink()

    def _is_input(self, path: Path) -> bool:
        if not os.path.exists(path):
            return False
        with self._lock:
            if self._inputs is None:
                inputs = Scratch("CREATE TABLE inputs (key, path); CREATE INDEX keys ON inputs (key)")
                for given in filter(os.path.exists, self.list_inputs()):
                    for place in _places(given):
                        inputs.run("INSERT INTO inputs VALUES (?, ?)", folded(place), encode(place))
                self._inputs = inputs
            alike = self._inputs.all("SELECT path FROM inputs WHERE key = ?", folded(next(_places(path))))
        return any(os.path.exists(decode(one)) and path.samefile(decode(one)) for (one,) in alike)


def _places(path: Path) -> Iterator[str]:
    """Where an existing file's name really is, and then that of each link's target in turn."""
    yield (place := os.path.join(os.path.realpath(path.parent), path.name))
    if os.path.islink(place):
        yield from _places(Path(place).parent / os.readlink(place))
