"""Matching a prompt file's paths, names and numbers to a job's files."""

import os
import posixpath
import re
from collections.abc import Iterator

from freesam.io.prompts import renaming
from freesam.io.prompts.entries import Image
from freesam.io.scratch import decode, encode
from freesam.jobs.inputs.index import Index, folded

_NUMBER = re.compile(r"(?:COCO_[a-z]+[0-9]{4}_)?0*([0-9]+)")

Match = tuple[list[int], bool]  # none, the one, or two of several files; and whether all the folders agree


def index_aliases(index: Index) -> None:
    for file, absolute, inside in index.stream("SELECT id, absolute, inside FROM files"):
        absolute, inside = _normal(_as_utf8(decode(absolute))), _normal(_as_utf8(decode(inside)))
        bare = posixpath.splitext(absolute)[0]
        renamed, words = renaming.words(stem := posixpath.basename(bare))
        aliases = {
            "exact": encode(inside),
            "inside": folded(inside),
            "inside bare": folded(posixpath.splitext(inside)[0]),
            "tail": _tail(absolute.split("/")),
            "tail bare": _tail(bare.split("/")),
            "renamed" if renamed else "plain": folded(words),
        }
        if number := _NUMBER.fullmatch(stem):
            aliases["number"] = encode(number[1])
        for kind, alias in aliases.items():
            index.run("INSERT INTO aliases VALUES (?, ?, ?)", kind, alias, file)


def find(index: Index, image: Image) -> Match:
    """An annotation file's own name must not point to another image than the one that it states."""
    reference = _as_utf8(image.reference) if image.mirrored else image.reference
    files, whole = _find(index, reference, image.mirrored)
    if image.stem and len((own := _find(index, _as_utf8(image.stem), False))[0]) == 1:
        return (sorted({*files, *own[0]}), True) if len(files) == 1 else own
    return files, whole


def _find(index: Index, reference: str, mirrored: bool) -> Match:
    """The first spelling, and the first rule, that finds any file decides."""
    for spelling in renaming.spellings(reference):
        for kind, alias, whole in _rules(_normal(spelling), mirrored):
            if files := _files(index, kind, alias):
                return files, whole and spelling == reference
    name = posixpath.basename(_normal(renaming.decoded(reference)))
    renamed, words = renaming.words(name if mirrored else posixpath.splitext(name)[0])
    return _files(index, "plain" if renamed else "renamed", folded(words)), False


def _rules(path: str, mirrored: bool) -> Iterator[tuple[str, bytes, bool]]:
    parts = path.split("/")
    if not mirrored:
        yield "exact", encode(path), True
        yield "inside", folded(path), True
        yield from (("tail", _tail(parts[start:]), start == 0) for start in range(len(parts)))
    yield "inside bare", folded(path), True
    if mirrored:  # train/labels/a.txt belongs to train/images/a.jpg
        yield "tail bare", _tail(["images" if part == "labels" else part for part in parts]), True
    yield "tail bare", _tail(parts), True
    if not mirrored and (number := _NUMBER.fullmatch(path)):
        yield "number", encode(number[1]), True


def _files(index: Index, kind: str, alias: bytes) -> list[int]:
    query = "SELECT file FROM aliases WHERE kind = ? AND alias BETWEEN ? AND ? LIMIT 2"
    return [file for (file,) in index.all(query, kind, alias, alias + b"\xff" * kind.startswith("tail"))]


def _as_utf8(path: str) -> str:
    """As a prompt file spells it, whatever the locale."""
    return os.fsencode(path).decode(errors="surrogateescape")


def _normal(path: str) -> str:
    return posixpath.normpath(path.strip().replace("\\", "/"))


def _tail(parts: list[str]) -> bytes:
    """From the last part to the first, so that a common ending is a range of keys."""
    return folded("/".join(reversed(parts)) + "/")
