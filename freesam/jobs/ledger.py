"""The record of a job's progress, kept in OUT/.freesam. docs/jobs.md specifies it.

Nothing in it depends on when or in how many runs the work was done.
"""

import contextlib
import hashlib
import json
import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from freesam import __version__
from freesam.errors import FreesamError, first_line
from freesam.io.files import atomic_write, partial_of
from freesam.jobs.guards import clear_the_way
from freesam.jobs.work import Item, Outcome

FOLDER = ".freesam"
FORMAT_VERSION = 1
_PATIENCE = 5  # seconds
# The fields of a prompt that are part of a stamp, in this order.
_PROMPT_V1 = ("box", "points", "relative", "id", "category_id", "category", "score")

Record = dict[str, Any]


class Ledger:
    def __init__(
        self,
        output: Path,
        settings: Record,
        *,
        replace_existing: bool,
        overwrite: bool,
        inputs: Sequence[Path] = (),
    ) -> None:
        """With `replace_existing`, runs with any settings may write to one folder, each replacing its images'
        results. Nothing is created or deleted until there is a result, and `inputs` are never deleted."""
        self.output, self._home, self._inputs = output, output / FOLDER, inputs
        self._settings = json.loads(json.dumps(settings))
        self._replace_existing, self._overwrite = replace_existing, overwrite
        self._lock = FileLock(
            self._home / "lock", timeout=_PATIENCE if replace_existing else 0, thread_local=False
        )
        self._opening, self._is_open = threading.Lock(), False
        self._stamps: dict[str, str | None] = {}  # of the items in progress, taken before they were read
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
        self._lock.release()

    def _claim(self) -> None:
        path, earlier = self._home / "job.json", None
        if path.exists():
            earlier = _read(path)
            if earlier is None and not self._overwrite:
                raise FreesamError(f"{path} is damaged: start again with --overwrite")
            if earlier is not None and earlier.get("version") != FORMAT_VERSION:
                found = f"{self.output} holds a job of format version {earlier.get('version')}"
                raise FreesamError(
                    f"{found}, and freesam {__version__} reads only {FORMAT_VERSION}: upgrade it"
                )
        if earlier is not None and not self._overwrite and not (self._replace_existing and earlier["casual"]):
            self._require_same(earlier["settings"])
            self._replace_existing = False
        if self._overwrite:
            self._forget()
        record = {"version": FORMAT_VERSION, "casual": self._replace_existing, "settings": self._settings}
        with atomic_write(path, resumable=True) as file:
            file.write_bytes(json.dumps(record, indent=1).encode())

    def _require_same(self, earlier: Record) -> None:
        for name in {**earlier, **self._settings}:
            if (was := earlier.get(name)) != (now := self._settings.get(name)):
                raise FreesamError(
                    f"{self.output} holds a job with other settings ({name} was {json.dumps(was)}, and is "
                    f"now {json.dumps(now)}): choose another output folder, or replace it with --overwrite"
                )

    def _forget(self) -> None:
        """Delete what earlier runs wrote, and nothing else."""
        inputs = set(map(os.path.realpath, self._inputs))
        for entry in self._home.glob("done/*/*.json"):
            names = (_read(entry) or {}).get("files", ())
            deleted = self._delete(
                name for name in names if os.path.realpath(self.output / name) not in inputs
            )
            for folder in {path.parent for path in deleted}:
                with contextlib.suppress(OSError):  # it holds something else
                    os.removedirs(folder)
            entry.unlink()

    def _delete(self, names: Iterable[str]) -> list[Path]:
        # A record may have been edited, so ignore paths that lead out of the folder.
        paths = [
            self.output / name
            for name in names
            if not Path(name).is_absolute() and ".." not in Path(name).parts
        ]
        for path in paths:
            path.unlink(missing_ok=True)
            partial_of(path).unlink(missing_ok=True)
        return paths

    def _entry(self, name: str) -> Path:
        key = hashlib.sha256(os.fsencode(name)).hexdigest()[:32]
        return self._home / "done" / key[:2] / f"{key[2:]}.json"

    def _stamp(self, item: Item) -> str | None:
        """Changes with the image, its prompts or the settings."""
        try:
            image = _marks(item)
        except OSError:
            return None
        prompts = item.prompts and [
            {name: getattr(prompt, name) for name in _PROMPT_V1} | {"origin": None} for prompt in item.prompts
        ]
        facts = item.file_name, item.page, item.size, *image, prompts, self._settings
        return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:32]

    def recall(self, item: Item) -> Outcome | None:
        """The item's outcome, without its files, if an earlier run finished it and they are all there."""
        record, stamp = _read(self._entry(item.name)) if self._resumes else None, self._stamp(item)
        is_same = record is not None and stamp is not None and record.get("stamp") == stamp
        if not (
            record and is_same and all(_size(self.output / name) == n for name, n in record["files"].items())
        ):
            self._stamps[item.name] = stamp
            return None
        return Outcome(
            item, record["summary"], {}, record["part"], tuple(record["errors"]), tuple(record["warnings"])
        )

    def commit(self, outcome: Outcome) -> Outcome:
        """Write an outcome's files, from any thread. Returns it, or a failure if a file is in the way."""
        stamp = self._stamps.pop(outcome.item.name)
        if outcome.summary is None:
            return outcome
        try:
            self._store(outcome, stamp)
        except FreesamError as error:
            if not self._is_open:
                raise
            return Outcome(outcome.item, errors=(f"{outcome.item.path}: {first_line(error)}",))
        return replace(outcome, files=dict.fromkeys(outcome.files, b""))

    def require_free(self, names: Iterable[str]) -> None:
        """Fail now if `store_whole` would fail at the end."""
        clear_the_way(self.output, [name for name in names if not self._entry(f"/{name}").exists()], [], None)

    def store_whole(self, name: str, pieces: Iterable[str]) -> Path:
        """Write a file that the whole job makes."""
        self._reserve(f"/{name}", [name])  # no item has such a name
        with atomic_write(self.output / name, resumable=True) as partial, partial.open("wb") as file:
            file.writelines(piece.encode() for piece in pieces)
        return self.output / name

    def earlier_names(self) -> Iterator[str]:
        """The names of the items that earlier runs wrote files for."""
        for entry in self._home.glob("done/*/*.json") if self._resumes else ():
            if (record := _read(entry)) and record.get("files") and "source" in record:
                yield record["name"]

    def _store(self, outcome: Outcome, stamp: str | None) -> None:
        name, image = outcome.item.name, outcome.item.path if outcome.item.pixels is None else None
        self._reserve(name, list(outcome.files), image)
        for file_name, content in outcome.files.items():
            with atomic_write(self.output / file_name, resumable=True) as file:
                file.write_bytes(content)
        sizes = {file_name: len(content) for file_name, content in outcome.files.items()}
        reported = {key: getattr(outcome, key) for key in ("summary", "part", "errors", "warnings")}
        source = "" if image is None else os.path.abspath(image)
        self._note(name, {"source": source, "stamp": stamp, "files": sizes, **reported})

    def _reserve(self, name: str, files: list[str], image: Path | None = None) -> None:
        """Record that this job is about to write `files`, and delete those that `name` had before."""
        self.open()
        record = _read(self._entry(name)) or {}
        ours, source = list(record.get("files", ())), record.get("source", "")
        if (
            ours
            and not self._replace_existing
            and os.path.exists(source)
            and not (image and os.path.samefile(source, image))
        ):
            raise FreesamError(
                f"{self.output / ours[-1]} is a result of {source}; choose another output folder"
            )
        ours += clear_the_way(self.output, [file for file in files if file not in ours], ours, image)
        if ours or files:
            self._note(name, {"files": dict.fromkeys([*ours, *files])})
            self._delete(file for file in reversed(ours) if file not in files or len(files) > 1)

    def _note(self, name: str, record: Record) -> None:
        with atomic_write(self._entry(name), resumable=True) as file:
            file.write_bytes(json.dumps({"name": name, **record}).encode())


def _marks(item: Item) -> tuple[object, object]:
    """What distinguishes this image from another of the same name."""
    if item.pixels is not None:
        return item.pixels.shape, hashlib.sha256(item.pixels.data).hexdigest()
    stat = item.path.stat()
    return stat.st_size, stat.st_mtime_ns


def _size(path: Path) -> int | None:
    try:
        return path.stat().st_size
    except OSError:
        return None


def _read(path: Path) -> Record | None:
    try:
        record = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None
    return record if isinstance(record, dict) else None
