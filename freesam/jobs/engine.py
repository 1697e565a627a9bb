"""The job loop for one model. Threads read and write files while the calling thread feeds the device."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from freesam.jobs.inputs.reading import Loaded, read_item
from freesam.jobs.work import Item, Outcome, RunOptions, Settings
from freesam.models.family import Model

if TYPE_CHECKING:
    from freesam.jobs.batches import JobModel, Queued

_THREADS = min(4, os.cpu_count() or 1)  # for each of reading and writing; more only fight for the GIL
_WINDOW = 48  # images in flight on either side of the device
_WINDOW_BYTES = 256 << 20

Store = Callable[[Outcome], Outcome]


class Engine:
    def __init__(self, settings: Settings, options: RunOptions, model: Model = None) -> None:
        self.settings, self.options, self._given = settings, options, model
        self._largest = 0  # bytes, of the latest images

    @cached_property
    def model(self) -> "JobModel":
        """Loaded at the first readable image, so that input errors appear before torch is imported."""
        from freesam.jobs.batches import JobModel

        return JobModel(self.settings, self.options, self._given)

    def outcomes(self, items: Iterable[Item], store: Store = lambda x: x) -> Generator[Outcome, None, None]:
        """In the items' order. Each passes through `store` on a writing thread."""
        unread, batch_size = iter(items), 1
        reading: deque[Future[Loaded | Outcome]] = deque()
        writing: deque[Future[Outcome]] = deque()
        readers, writers = (ThreadPoolExecutor(_THREADS, "freesam-job") for _ in range(2))
        try:
            while True:
                window = min(_WINDOW, _WINDOW_BYTES // self._largest) if self._largest else 0
                while len(reading) <= window and (item := next(unread, None)) is not None:
                    reading.append(readers.submit(self._read, item))

                count = min(len(reading), batch_size, 1 + window // 2)
                batch = [reading.popleft().result() for _ in range(count)]
                queued = {}
                if readable := [one for one in batch if isinstance(one, Loaded)]:
                    queued = dict(zip(readable, self.model.start(readable), strict=True))
                    batch_size = self.model.batch_size
                for one in batch:
                    if isinstance(one, Loaded):
                        writing.append(writers.submit(self._write, one, queued[one], store))
                    else:
                        writing.append(writers.submit(store, one))

                while writing and (not batch or len(writing) > window or writing[0].done()):
                    yield writing.popleft().result()
                if not batch:
                    return
        finally:
            readers.shutdown(cancel_futures=True)
            writers.shutdown(cancel_futures=True)

    def _read(self, item: Item) -> Loaded | Outcome:
        loaded = read_item(item, self.settings, self.options.max_pixels)
        if isinstance(loaded, Loaded):
            self._largest = max(loaded.pixels.nbytes, self._largest * 15 // 16)
        return loaded

    def _write(self, one: Loaded, queued: "Queued", store: Store) -> Outcome:
        made = self.model.finish(one, queued)
        return store(replace(made, errors=one.errors + made.errors, warnings=one.warnings + made.warnings))
