"""The job loop for one model. Threads read and write files while the calling thread feeds the device.

On a GPU, those threads pass their work on to helper processes.
"""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from functools import cached_property
from typing import TYPE_CHECKING, TypeVar

from freesam.jobs.finishing import Segmented, Store, finish, with_notes
from freesam.jobs.held import NoModel
from freesam.jobs.helpers import Helpers
from freesam.jobs.inputs.reading import Loaded, item_bytes, read_item
from freesam.jobs.work import Item, Outcome, RunOptions, Settings
from freesam.models.family import Model

if TYPE_CHECKING:
    from freesam.jobs.batches import JobModel, Queued
    from freesam.jobs.phrases import PhraseModel

_THREADS = min(4, os.cpu_count() or 1)  # for each of reading and writing; more only fight for the GIL
# A queue on either side of the device is full at this many images, or once they are this large when decoded.
_WINDOW, _WINDOW_BYTES = 48, 256 << 20
_HELPED_BYTES = 64 << 20  # a larger image stays in this process, where it takes its memory only once

Delegate = Callable[[Item], Store | None]  # a helper's way to store that item's outcome, if there is one
T = TypeVar("T")


class _Queue(deque[tuple[Future[T], int]]):
    """Work under way, each piece with the bytes of its image."""

    def is_full(self) -> bool:
        return len(self) > _WINDOW or sum(size for _, size in self) >= _WINDOW_BYTES


class _ReadAhead:
    """Reads items in order. Each one's header comes first, to tell whether there is room for its pixels."""

    def __init__(
        self,
        items: Iterable[Item],
        threads: ThreadPoolExecutor,
        helpers: Helpers,
        settings: Settings,
        max_pixels: int | None,
    ) -> None:
        self._helpers = helpers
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
                    sizing.append((item, self._threads.submit(self._size, item)))
                    continue
                if not sizing or len(reading) >= least:
                    return
            item, sized = sizing.popleft()
            size = sized.result()
            read = self._read_helped if _is_helped(self._helpers, item, size) else read_item
            reading.append((self._threads.submit(read, item, *self._how), size))

    def _size(self, item: Item) -> int:
        bare = Item(item.path, "", "", 0, page=item.page)
        helped = _is_helped(self._helpers, item, 0) and self._helpers.call(item_bytes, bare, *self._how)
        return helped or item_bytes(item, *self._how)

    def _read_helped(self, item: Item, settings: Settings, max_pixels: int | None) -> Loaded | Outcome:
        """What a helper cannot read is tried here too, since the program may have added to Pillow."""
        found = self._helpers.call(read_item, item, settings, max_pixels)
        return found if isinstance(found, Loaded) else read_item(item, settings, max_pixels)


def _is_helped(helpers: Helpers, item: Item, size: int) -> bool:
    return bool(helpers) and item.pixels is None and size <= _HELPED_BYTES


class Engine:
    def __init__(
        self, settings: Settings, options: RunOptions, model: Model = None, helpers: int = 0
    ) -> None:
        """helpers: how many processes to start if the model takes batches, as it does on a GPU."""
        self.settings, self.options, self._given, self._helper_count = settings, options, model, helpers

    @cached_property
    def model(self) -> "JobModel | PhraseModel | NoModel":
        """Loaded at the first readable image, so that input errors appear before torch is imported."""
        if not self.settings.model:
            return NoModel(self.settings)
        if self.settings.text:
            from freesam.jobs.phrases import PhraseModel

            return PhraseModel(self.settings, self.options)
        if self._given is None:
            from freesam.loader import start_device

            start_device(self.options.device)  # during the next import, which brings torchvision
        from freesam.jobs.batches import JobModel

        return JobModel(self.settings, self.options, self._given)

    def outcomes(
        self, items: Iterable[Item], store: Store = lambda x: x, delegate: Delegate = lambda item: None
    ) -> Generator[Outcome, None, None]:
        """In the items' order. Each passes through `store` on a writing thread."""
        writing: _Queue[Outcome] = _Queue()
        helpers, readers = Helpers(), ThreadPoolExecutor(_THREADS, "freesam-job")
        writers = ThreadPoolExecutor(max(_THREADS, self._helper_count - 2), "freesam-job")
        reading, batch_size = _ReadAhead(items, readers, helpers, self.settings, self.options.max_pixels), 1

        def write(one: Loaded, queued: "Queued", size: int) -> Outcome:
            made = self.model.finish(one, queued)
            if not isinstance(made, Segmented):
                return store(with_notes(one, made))
            if _is_helped(helpers, one.item, size):
                return store(helpers.call(finish, made, self.settings, delegate(one.item)))
            return store(finish(made, self.settings))

        try:
            while True:
                batch = reading.next_batch(batch_size)
                queued = {}
                if readable := [one for one, _ in batch if isinstance(one, Loaded)]:
                    batch_size = self.model.batch_size
                    if batch_size > 1 and not helpers:  # they start while the first batch compiles
                        helpers.start(self._helper_count)
                    queued = dict(zip(readable, self.model.start(readable), strict=True))
                for one, size in batch:
                    if isinstance(one, Loaded):
                        writing.append((writers.submit(write, one, queued[one], size), size))
                    else:
                        writing.append((writers.submit(store, one), 0))

                while writing and (not batch or writing.is_full() or writing[0][0].done()):
                    yield writing.popleft()[0].result()
                if not batch:
                    return
        finally:
            with closing(helpers):
                readers.shutdown(cancel_futures=True)
                writers.shutdown(cancel_futures=True)
