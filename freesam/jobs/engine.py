"""The job loop for one model. Threads read and write files while the calling thread feeds the device."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, TypeVar

from freesam.jobs.inputs.reading import Loaded, item_bytes, read_item
from freesam.jobs.work import Item, Outcome, RunOptions, Settings
from freesam.models.family import Model

if TYPE_CHECKING:
    from freesam.jobs.batches import JobModel, Queued

_THREADS = min(4, os.cpu_count() or 1)  # for each of reading and writing; more only fight for the GIL
# A queue on either side of the device is full at this many images, or once they are this large when decoded.
_WINDOW, _WINDOW_BYTES = 48, 256 << 20

Store = Callable[[Outcome], Outcome]
T = TypeVar("T")


class _Queue(deque[tuple[Future[T], int]]):
    """Work under way, each piece with the bytes of its image."""

    def is_full(self) -> bool:
        return len(self) > _WINDOW or sum(size for _, size in self) >= _WINDOW_BYTES


class _ReadAhead:
    """Reads items in order. Each one's header comes first, to tell whether there is room for its pixels."""

    def __init__(
        self, items: Iterable[Item], threads: ThreadPoolExecutor, settings: Settings, max_pixels: int | None
    ) -> None:
        self._unread, self._threads, self._how = iter(items), threads, (settings, max_pixels)
        self._sizing: deque[tuple[Item, Future[int]]] = deque()
        self._reading: _Queue[Loaded | Outcome] = _Queue()

    def next_batch(self, most: int) -> list[tuple[Loaded | Outcome, int]]:
        """About half of a full queue at most, so that the other half is read while the device works."""
        batch: list[tuple[Loaded | Outcome, int]] = []
        most, room = min(most, 1 + _WINDOW // 2), _WINDOW_BYTES // 2
        self._fill(2 * most if self._reading else _WINDOW + 1)
        while self._reading and len(batch) < most and room > 0:
            future, size = self._reading.popleft()
            batch.append((future.result(), size))
            room -= size
        return batch

    def _fill(self, least: int) -> None:
        """Waits for headers only while fewer than `least` items are being read."""
        sizing, reading = self._sizing, self._reading
        while not reading.is_full():
            # An array is a copy from the moment that it is taken, so it must count at once.
            if not (sizing and (sizing[0][1].done() or sizing[0][0].pixels is not None)):
                if len(sizing) + len(reading) <= _WINDOW and (item := next(self._unread, None)) is not None:
                    sizing.append((item, self._threads.submit(item_bytes, item, *self._how)))
                    continue
                if not sizing or len(reading) >= least:
                    return
            item, size = sizing.popleft()
            reading.append((self._threads.submit(read_item, item, *self._how), size.result()))


class Engine:
    def __init__(self, settings: Settings, options: RunOptions, model: Model = None) -> None:
        self.settings, self.options, self._given = settings, options, model

    @cached_property
    def model(self) -> "JobModel":
        """Loaded at the first readable image, so that input errors appear before torch is imported."""
        from freesam.jobs.batches import JobModel

        return JobModel(self.settings, self.options, self._given)

    def outcomes(self, items: Iterable[Item], store: Store = lambda x: x) -> Generator[Outcome, None, None]:
        """In the items' order. Each passes through `store` on a writing thread."""
        writing: _Queue[Outcome] = _Queue()
        readers, writers = (ThreadPoolExecutor(_THREADS, "freesam-job") for _ in range(2))
        reading, batch_size = _ReadAhead(items, readers, self.settings, self.options.max_pixels), 1
        try:
            while True:
                batch = reading.next_batch(batch_size)
                queued = {}
                if readable := [one for one, _ in batch if isinstance(one, Loaded)]:
                    queued = dict(zip(readable, self.model.start(readable), strict=True))
                    batch_size = self.model.batch_size
                for one, size in batch:
                    if isinstance(one, Loaded):
                        writing.append((writers.submit(self._write, one, queued[one], store), size))
                    else:
                        writing.append((writers.submit(store, one), 0))

                while writing and (not batch or writing.is_full() or writing[0][0].done()):
                    yield writing.popleft()[0].result()
                if not batch:
                    return
        finally:
            readers.shutdown(cancel_futures=True)
            writers.shutdown(cancel_futures=True)

    def _write(self, one: Loaded, queued: "Queued", store: Store) -> Outcome:
        made = self.model.finish(one, queued)
        return store(replace(made, errors=one.errors + made.errors, warnings=one.warnings + made.warnings))
