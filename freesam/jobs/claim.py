"""A job's claim on its output folder: the lock, and the settings in job.json."""

import json
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from freesam import __version__
from freesam.errors import FreesamError
from freesam.io.files import atomic_write
from freesam.io.prompts.entries import Source
from freesam.io.prompts.yolo_dataset import Dataset, is_yaml
from freesam.jobs.records import FOLDER

FORMAT_VERSION = 2
_PATIENCE = 5  # seconds

Description = dict[str, Any]  # a job's settings, as JSON


class Claim:
    def __init__(
        self,
        output: Path,
        settings: Description,
        is_shared: bool,
        clear: Callable[[], None] | None,
        prompts: Path | None,
    ) -> None:
        """is_shared: runs with any settings may write to the folder, each replacing its images' results.
        clear: for --overwrite, deletes an earlier job's results.
        prompts: the prompt file or folder."""
        self._output, self._home, self._settings, self._clear = output, output / FOLDER, settings, clear
        self.is_shared, self.version = is_shared, FORMAT_VERSION
        self._lock = FileLock(self._home / "lock", timeout=_PATIENCE if is_shared else 0, thread_local=False)
        self._taking, self.is_taken = threading.Lock(), False
        self._prompt_folder = _place_above(output, prompts)

    def has_written_among_prompts(self) -> bool:
        """Whether the folder's job read these very prompts, and wrote its results into their folder."""
        match _read_json(self._home / "job.json"):
            case {"prompt_folder": str(place)}:
                return place == self._prompt_folder
        return False

    def lock(self) -> None:
        """Keep other jobs out, without yet touching an earlier job's settings or results."""
        self._home.mkdir(parents=True, exist_ok=True)
        try:
            if not self._lock.is_locked:
                self._lock.acquire()
        except Timeout:
            raise FreesamError(f"another job is writing to {self._output}") from None

    def take(self) -> None:
        with self._taking:
            if self.is_taken:
                return
            self.lock()
            try:
                self._note_settings()
                self.is_taken = True
            finally:
                if self.is_shared or not self.is_taken:  # such runs may also run side by side
                    self._lock.release()

    def release(self) -> None:
        self._lock.release()

    def _note_settings(self) -> None:
        path = self._home / "job.json"
        place: object = self._prompt_folder
        match _read_json(path):
            case {"version": int(version)} if version > FORMAT_VERSION:
                found = f"{self._output} holds a job of format version {version}"
                raise FreesamError(
                    f"{found}, and freesam {__version__} reads up to {FORMAT_VERSION}: upgrade it"
                )
            case _ if self._clear is not None:
                self._clear()
            case {"version": 1 | 2 as version, "casual": bool(casual), "settings": dict(settings), **rest}:
                self.version, place = version, rest.get("prompt_folder")
                if not (self.is_shared and casual):
                    self._require_same(settings)
                    self.is_shared = False
            case _ if path.exists():
                raise FreesamError(f"{path} is damaged: delete it to resume, or start again with --overwrite")
        job = {"version": self.version, "casual": self.is_shared, "settings": self._settings}
        job |= {"prompt_folder": place} if place else {}
        with atomic_write(path, resumable=True) as file:
            file.write_bytes(json.dumps(job, indent=1).encode())

    def _require_same(self, earlier: Description) -> None:
        for name in {**earlier, **self._settings}:
            if (was := earlier.get(name)) != (now := self._settings.get(name)):
                raise FreesamError(
                    f"{self._output} holds a job with other settings ({name} was {json.dumps(was)}, and is "
                    f"now {json.dumps(now)}): choose another output folder, or replace it with --overwrite"
                )


def _place_above(output: Path, prompts: Path | None) -> str | None:
    """The path from `output` to `prompts`, if that is the same folder or holds it."""
    if prompts is None:
        return None
    if is_yaml(prompts):  # it stands for a folder of labels
        prompts = Dataset(Source(prompts, prompts.name)).labels.path
    inner, outer = Path(os.path.realpath(output)), os.path.realpath(prompts)
    return Path(os.path.relpath(outer, inner)).as_posix() if inner.is_relative_to(outer) else None


def _read_json(path: Path) -> object:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return None
