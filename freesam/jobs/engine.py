"""Items in, outcomes out, on one model. Threads read and write while the calling one feeds the device."""

import itertools
import os
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from freesam.jobs.overlap import overlapped
from freesam.jobs.reading import Loaded, read_item
from freesam.jobs.work import Item, Machine, Outcome, Settings, image_failure

if TYPE_CHECKING:
    from freesam.jobs.segmenter import Segmenter
    from freesam.stock import Sam

_THREADS = min(4, os.cpu_count() or 1)  # for each of reading and writing; more only fight for the GIL
_WINDOW = 48  # images under way on either side of the device
_WINDOW_BYTES = 256 << 20

Pending = Callable[[], Outcome]


class Engine:
    def __init__(self, settings: Settings, machine: Machine, sam: "Sam | None" = None) -> None:
        self.settings, self.machine, self._sam = settings, machine, sam
        self._segmenter: Segmenter | None = None
        self._largest = 0  # bytes, of the latest images

    def load(self) -> "Segmenter":
        """The model. It is loaded for the first image that can be read, so that mistakes show at once."""
        if self._segmenter is None:
            from freesam.jobs.segmenter import Segmenter

            self._segmenter = Segmenter(self.settings, self.machine, self._sam)
        return self._segmenter

    def outcomes(
        self, items: Iterable[Item], then: Callable[[Outcome], Outcome] = lambda x: x
    ) -> Generator[Outcome, None, None]:
        """In the items' order. `then` is applied to each on a writing thread."""
        loaded = overlapped(self._read, items, _THREADS, self._window)
        return overlapped(lambda pending: then(pending()), self._started(loaded), _THREADS, self._window)

    def _window(self) -> int:
        return min(_WINDOW, _WINDOW_BYTES // self._largest) if self._largest else 0

    def _read(self, item: Item) -> Loaded | Outcome:
        loaded = read_item(item, self.settings, self.machine.max_pixels)
        if isinstance(loaded, Loaded):
            self._largest = max(loaded.pixels.nbytes, self._largest * 15 // 16)
        return loaded

    def _started(self, inputs: Iterator[Loaded | Outcome]) -> Iterator[Pending]:
        for first in inputs:
            if isinstance(first, Outcome):
                yield _constant(first)
                continue
            segmenter = self.load()
            batch = [first, *itertools.islice(inputs, min(segmenter.batch_size - 1, self._window() // 2))]
            started = iter(segmenter.start([one for one in batch if isinstance(one, Loaded)]))
            for one in batch:
                yield _constant(one) if isinstance(one, Outcome) else _guarded(one, next(started))


def _constant(outcome: Outcome) -> Pending:
    return lambda: outcome


def _guarded(loaded: Loaded, pending: Pending) -> Pending:
    item, errors, warnings = loaded.item, loaded.errors, loaded.warnings

    def finish() -> Outcome:
        try:
            outcome = pending()
        except Exception as error:
            outcome = Outcome(item, errors=(f"{item.path}: {image_failure(error)}",))
        return replace(outcome, errors=errors + outcome.errors, warnings=warnings + outcome.warnings)

    return finish
