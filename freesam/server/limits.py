"""The limits that docs/serving.md states, and the queues that hold the server to them."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from freesam.errors import FreesamError

MIB = 1 << 20

MAX_UPLOAD = 256 * MIB
MAX_JSON = MIB
MAX_LABEL_STUDIO_JSON = 32 * MIB  # a task comes with all its annotations
MAX_PIXELS = 250_000_000
MAX_PROMPTS = 1024
MAX_POINTS = 64  # in a prompt
MAX_GRID_POINTS = 25_000  # in all the crops of an image
MAX_CLICK_PROMPTS = 16  # a request with more is a batch
STALL_SECONDS = 60  # without a byte of an upload

QUEUED_CLICKS = 256
QUEUED_BATCHES = 16
QUEUED_UPLOADS = 64
QUEUED_UPLOAD_MIB = 1024

STORE_MIB = 1024


class Refusal(FreesamError):
    """Bad input that has a more exact HTTP status than 400."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Quota:
    """How much work may be waiting or running. Only the event loop takes from it."""

    def __init__(self, limit: int, what: str) -> None:
        self._limit, self._what, self._taken, self._finished = limit, what, 0, 0
        self._changed = threading.Condition()

    @contextmanager
    def take(self, amount: int = 1) -> Iterator[None]:
        if self._taken + amount > self._limit:
            raise Refusal(429, f"the server is at its limit of {self._what}: try again soon")
        self._taken += amount
        try:
            yield
        finally:
            with self._changed:
                self._taken, self._finished = self._taken - amount, self._finished + 1
                self._changed.notify_all()

    def give_way(self, turns: int, seconds: float) -> None:
        """Wait, on any other thread, until no work is queueing or `turns` pieces of it have finished."""
        with self._changed:
            enough = self._finished + turns
            self._changed.wait_for(lambda: self._taken <= 1 or self._finished >= enough, seconds)
