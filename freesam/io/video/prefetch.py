"""Running an iterator ahead of its reader."""

from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


def prefetched(items: Iterator[T], depth: int) -> Generator[T, None, None]:
    """The same items and errors, made up to `depth` ahead on another thread. Closing stops the thread."""
    if not depth:
        yield from items
        return

    def take() -> T | None:
        return next(items, None)

    thread = ThreadPoolExecutor(1, "freesam-video")
    try:
        waiting = deque(thread.submit(take) for _ in range(depth))
        while (item := waiting.popleft().result()) is not None:
            waiting.append(thread.submit(take))
            yield item
    finally:
        thread.shutdown(cancel_futures=True)
