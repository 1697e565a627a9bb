"""The temporary database that holds a catalogue, so that a large one uses no memory."""

import unicodedata

from freesam.errors import one_line
from freesam.io.scratch import Scratch, encode

_SCHEMA = """
CREATE TABLE found (place PRIMARY KEY) WITHOUT ROWID;
CREATE TABLE left_out (id INTEGER PRIMARY KEY, absolute UNIQUE, path, inside, reason);
CREATE TABLE files (id INTEGER PRIMARY KEY, absolute UNIQUE, path, inside, stem);
CREATE TABLE names (name PRIMARY KEY, next) WITHOUT ROWID;
CREATE TABLE aliases (kind, alias, file, PRIMARY KEY (kind, alias, file)) WITHOUT ROWID;
CREATE TABLE images (id INTEGER PRIMARY KEY, key UNIQUE, image);
CREATE TABLE rows (id INTEGER PRIMARY KEY, key, row);
CREATE TABLE features (id INTEGER PRIMARY KEY, is_used, crs, west, south, east, north, feature);
CREATE TABLE parts (object, has_category);
CREATE TABLE matches (file, image, whole, PRIMARY KEY (file, image)) WITHOUT ROWID;
CREATE TABLE notes (id INTEGER PRIMARY KEY, problem, place, message);
CREATE TABLE stated (path PRIMARY KEY, split) WITHOUT ROWID;
CREATE TABLE unsplit (id INTEGER PRIMARY KEY, split, draw, has_objects, item);
CREATE TABLE items (id INTEGER PRIMARY KEY, item);
"""


class Index(Scratch):
    def __init__(self) -> None:
        super().__init__(_SCHEMA)

    def note(self, message: str, *, problem: bool = True, place: str = "") -> None:
        """Notes are reported sorted by `place`, then in insertion order."""
        self.run("INSERT INTO notes VALUES (NULL, ?, ?, ?)", problem, encode(place), one_line(message))

    def has_problems(self) -> bool:
        return bool(self.all("SELECT 1 FROM notes WHERE problem LIMIT 1"))


def folded(text: str) -> bytes:
    """A key that is equal for names that macOS or Windows treats as the same."""
    return encode(unicodedata.normalize("NFC", text).casefold())
