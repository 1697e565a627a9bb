"""Matching a prompt file's paths, names and numbers to a job's files."""

import os
import posixpath
import re
from enum import IntEnum
from typing import NamedTuple

from freesam.io.prompts import renaming
from freesam.io.prompts.entries import Image
from freesam.io.scratch import decode, encode
from freesam.jobs.inputs.index import Index, folded

_NUMBER = re.compile(r"(?:COCO_[a-z]+[0-9]{4}_)?0*([0-9]+)")


class _Alias(IntEnum):
    EXACT = 0  # the path inside the input folder
    INSIDE = 1  # the same in any letter case
    INSIDE_BARE = 2  # and without its suffix
    TAIL = 3  # the absolute path from its last part to its first, so that a common ending is a range of keys
    TAIL_BARE = 4
    NUMBER = 5
    PLAIN = 6  # the words of its stem
    RENAMED = 7  # or, if a tool renamed the file, those of its original stem


class Match(NamedTuple):
    files: list[int]  # none, the one, or two of several
    whole: bool = True  # whether all the folders of the reference agree with the file's


def index_aliases(index: Index) -> None:
    for file, absolute, inside in index.stream("SELECT id, absolute, inside FROM files"):
        absolute, inside = _normal(_as_utf8(absolute)), _normal(_as_utf8(inside))
        bare = posixpath.splitext(absolute)[0]
        aliases = {
            _Alias.EXACT: encode(inside),
            _Alias.INSIDE: folded(inside),
            _Alias.INSIDE_BARE: folded(posixpath.splitext(inside)[0]),
            _Alias.TAIL: _tail(absolute.split("/")),
            _Alias.TAIL_BARE: _tail(bare.split("/")),
        }
        renamed, words = renaming.words(posixpath.basename(bare))
        aliases[_Alias.RENAMED if renamed else _Alias.PLAIN] = folded(words)
        if number := _NUMBER.fullmatch(posixpath.basename(bare)):
            aliases[_Alias.NUMBER] = encode(number[1])
        for kind, alias in aliases.items():
            index.run("INSERT INTO aliases VALUES (?, ?, ?)", int(kind), alias, file)


def find(index: Index, image: Image) -> Match:
    """An annotation file's own name must not point to another image than the one that it states."""
    reference = _as_utf8(encode(image.reference)) if image.mirrored else image.reference
    match = _find(index, reference, image.mirrored)
    if image.stem and len((own := _find(index, _as_utf8(encode(image.stem)), False)).files) == 1:
        return Match(sorted({*match.files, *own.files})) if len(match.files) == 1 else own
    return match


def _find(index: Index, reference: str, mirrored: bool) -> Match:
    """The first spelling, and the first rule, that finds any file decides."""
    for spelling in renaming.spellings(reference):
        if (match := _find_path(index, _normal(spelling), mirrored)).files:
            return match._replace(whole=match.whole and spelling == reference)
    name = posixpath.basename(_normal(renaming.decoded(reference)))
    renamed, words = renaming.words(name if mirrored else posixpath.splitext(name)[0])
    return Match(_files(index, _Alias.PLAIN if renamed else _Alias.RENAMED, folded(words)), whole=False)


def _find_path(index: Index, path: str, mirrored: bool) -> Match:
    parts = path.split("/")

    def ending(kind: _Alias, parts: list[str]) -> list[int]:
        return _files(index, kind, tail := _tail(parts), tail + b"\xff")

    if not mirrored:
        if files := _files(index, _Alias.EXACT, encode(path)) or _files(index, _Alias.INSIDE, folded(path)):
            return Match(files)
        for start in range(len(parts)):
            if files := ending(_Alias.TAIL, parts[start:]):
                return Match(files, whole=start == 0)
    files = _files(index, _Alias.INSIDE_BARE, folded(path))
    if not files and mirrored:  # train/labels/a.txt belongs to train/images/a.jpg
        files = ending(_Alias.TAIL_BARE, ["images" if part == "labels" else part for part in parts])
    files = files or ending(_Alias.TAIL_BARE, parts)
    if not files and not mirrored and (number := _NUMBER.fullmatch(path)):
        files = _files(index, _Alias.NUMBER, encode(number[1]))
    return Match(files)


def _files(index: Index, kind: _Alias, low: bytes, high: bytes | None = None) -> list[int]:
    query = "SELECT file FROM aliases WHERE kind = ? AND alias BETWEEN ? AND ? LIMIT 2"
    return [file for (file,) in index.all(query, int(kind), low, high or low)]


def _as_utf8(path: bytes) -> str:
    """As a prompt file spells it, whatever the locale."""
    return os.fsencode(decode(path)).decode(errors="surrogateescape")


def _normal(path: str) -> str:
    return posixpath.normpath(path.strip().replace("\\", "/"))


def _tail(parts: list[str]) -> bytes:
    return folded("/".join(reversed(parts)) + "/")
