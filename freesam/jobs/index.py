"""The temporary database in which a catalogue is made and kept, so that its size costs no memory."""

import sqlite3
import threading
import unicodedata
from collections.abc import Iterator
from typing import Any

from freesam.errors import one_line

_SCHEMA = """
PRAGMA temp_store = FILE;
PRAGMA journal_mode = OFF;
CREATE TABLE found (place PRIMARY KEY) WITHOUT ROWID;
CREATE TABLE files (id INTEGER PRIMARY KEY, absolute UNIQUE, path, inside, stem);
CREATE TABLE names (name PRIMARY KEY, next) WITHOUT ROWID;
CREATE TABLE aliases (kind, alias, file, PRIMARY KEY (kind, alias, file)) WITHOUT ROWID;
CREATE TABLE images (id INTEGER PRIMARY KEY, key UNIQUE, image);
CREATE TABLE rows (id INTEGER PRIMARY KEY, key, row);
CREATE TABLE matches (file, image, whole, PRIMARY KEY (file, image)) WITHOUT ROWID;
CREATE TABLE notes (id INTEGER PRIMARY KEY, problem, place, message);
CREATE TABLE items (id INTEGER PRIMARY KEY, item);
"""


class Index:
    """Text goes in and comes out through `encode` and `decode`, as SQLite's own must be valid UTF-8."""

    def __init__(self) -> None:
        # With no name, SQLite unlinks the file as it opens it: not even SIGKILL leaves it behind.
        self._database = sqlite3.connect("", check_same_thread=False)
        self._lock = threading.Lock()
        self._database.executescript(_SCHEMA)

    def run(self, statement: str, *values: Any) -> int:
        """Gives the number of rows that it changed."""
        return self._database.execute(statement, values).rowcount

    def all(self, query: str, *values: Any) -> list[Any]:
        return self._database.execute(query, values).fetchall()

    def stream(self, query: str, *values: Any) -> Iterator[Any]:
        """For results of any length, from any thread."""
        with self._lock:
            cursor = self._database.cursor().execute(query, values)
        while True:
            with self._lock:
                rows = cursor.fetchmany(32)
            if not rows:
                return
            yield from rows

    def note(self, message: str, *, problem: bool = True, place: str = "") -> None:
        """Notes are told in the order of `place`, and then as they came."""
        self.run("INSERT INTO notes VALUES (NULL, ?, ?, ?)", problem, encode(place), one_line(message))

    def close(self) -> None:
        with self._lock:
            self._database.close()


def encode(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def decode(data: bytes) -> str:
    return data.decode(errors="surrogatepass")


def folded(text: str) -> bytes:
    """Equal for names that macOS or Windows takes for the same."""
    return encode(unicodedata.normalize("NFC", text).casefold())
