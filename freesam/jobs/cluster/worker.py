"""The classes that run as Ray actors.

Ray restarts a dead worker and resends its chunks forever. To stop that, another process counts how often
each step was started and not finished.
"""

import os
import warnings
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

from freesam.errors import FreesamError
from freesam.jobs.engine import Engine
from freesam.jobs.videos.engine import VideoEngine
from freesam.jobs.work import Item, Outcome, RunOptions, Settings, TrackSettings

_DEATHS = 2  # worker deaths in one step before that step is blamed


class Attempts:
    def __init__(self) -> None:
        self._unfinished: Counter[Hashable] = Counter()

    def begin(self, step: Hashable) -> int:
        """Count an attempt, and return the number of earlier unfinished ones."""
        self._unfinished[step] += 1
        return self._unfinished[step] - 1

    def finish(self, step: Hashable) -> None:
        self._unfinished.pop(step, None)


class Worker:
    def __init__(self, number: int, settings: Settings, options: RunOptions, folder: str) -> None:
        """`folder` is the driver's working directory."""
        self._engine = (
            VideoEngine(settings, options)
            if isinstance(settings, TrackSettings)
            else Engine(settings, options)
        )
        self._is_loaded = False
        self._number, self._folder = number, folder
        self._is_there = os.path.isdir(folder)
        if self._is_there:
            os.chdir(folder)

    def ready(self) -> None:
        """Returns once Ray has scheduled this worker."""

    def run(self, chunk: list[Item], attempts: Any) -> tuple[list[Outcome], list[tuple[str, type[Warning]]]]:
        """The chunk's outcomes, and the warnings raised meanwhile."""
        self._attempts = attempts  # a handle among a restartable actor's own arguments makes Ray complain
        if not self._is_there and not all(item.path.is_absolute() for item in chunk):
            raise FreesamError(f"a worker's machine has no folder {self._folder}: give absolute paths")
        with warnings.catch_warnings(record=True) as caught:
            self._load()
            with self._attempt("chunk", chunk[0].name) as deaths:
                outcomes = list(map(self._alone, chunk) if deaths else self._engine.outcomes(chunk))
        return outcomes, [(str(one.message), one.category) for one in caught]

    def _load(self) -> None:
        if self._is_loaded:
            return
        with self._attempt("load", self._number) as deaths:
            if deaths >= _DEATHS:
                raise FreesamError("a worker keeps dying as it loads the model, perhaps for lack of memory")
            _ = self._engine.model
        self._is_loaded = True

    def _alone(self, item: Item) -> Outcome:
        import ray

        # A fatal image's count is never cleared, because another image in its chunk may cause a retry.
        if ray.get(self._attempts.begin.remote(("image", item.name))) >= _DEATHS:
            message = f"{item.path}: its worker died on every attempt, perhaps for lack of memory"
            return Outcome(item, errors=(message,))
        [outcome] = self._engine.outcomes([item])
        ray.get(self._attempts.finish.remote(("image", item.name)))
        return outcome

    @contextmanager
    def _attempt(self, *step: Hashable) -> Iterator[int]:
        """Yields the number of workers that have died in this step."""
        import ray

        deaths = ray.get(self._attempts.begin.remote(step))
        try:
            yield deaths
        finally:
            ray.get(self._attempts.finish.remote(step))
