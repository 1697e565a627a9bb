"""A temporary database for data that would otherwise fill memory in a large job."""

import sqlite3
import threading
from collections.abc import Iterator
from typing import Any

from freesam.errors import FreesamError


class Scratch:
    """Pass text through `encode` and `decode`, because SQLite's own text must be valid UTF-8."""

    def __init__(self, schema: str) -> None:
        # With no name, SQLite unlinks the file as it opens it: not even SIGKILL leaves it behind.
        self._database = sqlite3.connect("", check_same_thread=False)
        self._lock = threading.Lock()
        self._database.executescript(f"PRAGMA temp_store = FILE; PRAGMA journal_mode = OFF; {schema}")

    def run(self, statement: str, *values: Any) -> int:
        """Returns the number of rows that it changed."""
        return self._execute(statement, values).rowcount

    def all(self, query: str, *values: Any) -> list[Any]:
        return self._execute(query, values).fetchall()

    def stream(self, query: str, *values: Any) -> Iterator[Any]:
        """For results of any length, from any thread."""
        with self._lock:
            cursor = self._execute(query, values)
        while True:
            with self._lock:
                rows = cursor.fetchmany(32)
            if not rows:
                return
            yield from rows

    def _execute(self, statement: str, values: tuple[Any, ...]) -> sqlite3.Cursor:
        try:
            return self._database.execute(statement, values)
        except sqlite3.OperationalError as error:
            raise FreesamError(
                f"cannot keep the job's index in the temporary folder (TMPDIR): {error}"
            ) from error

    def close(self) -> None:
        with self._lock:
            self._database.close()


def encode(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def decode(data: bytes) -> str:
    return data.decode(errors="surrogatepass")
