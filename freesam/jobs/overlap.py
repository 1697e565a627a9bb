"""Running one step of a job ahead of the next."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

A = TypeVar("A")
B = TypeVar("B")


def overlapped(
    function: Callable[[A], B], inputs: Iterable[A], threads: int, window: Callable[[], int]
) -> Generator[B, None, None]:
    """`map` on threads, in order. Unlike an executor's, it reads at most `window()` inputs ahead."""
    under_way: deque[Future[B]] = deque()
    pool = ThreadPoolExecutor(threads, "freesam-job")
    try:
        for one in inputs:
            under_way.append(pool.submit(function, one))
            while under_way and (len(under_way) > window() or under_way[0].done()):
                yield under_way.popleft().result()
        while under_way:
            yield under_way.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
