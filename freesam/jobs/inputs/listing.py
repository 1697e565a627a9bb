"""A job's image files, and the names of their results."""

import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath

from freesam.errors import FreesamError, first_line
from freesam.io.files import IMAGE_SUFFIXES
from freesam.io.scratch import decode, encode
from freesam.io.walking import walk
from freesam.jobs.inputs.index import Index, folded
from freesam.jobs.ledger import FOLDER
from freesam.jobs.work import Inputs


def list_files(index: Index, inputs: Inputs, output: Path) -> None:
    if isinstance(inputs, Mapping):
        for name in inputs:
            _add(index, Path(name), name, strip=Path(name).suffix.lower() in IMAGE_SUFFIXES)
        return
    for path in inputs:
        if os.path.isdir(path):
            _list_folder(index, path, output)
        else:
            _add(index, path, path.name)


def claim_name(index: Index, stem: str, *, own: bool) -> str:
    """`stem`, or else the first free one of `stem-2`, `stem-3`, ... `own` means that it is an input file's
    stem. Those are reserved from the start, so that no generated name takes one."""
    key = folded(stem)
    if own and index.run("UPDATE names SET next = 2 WHERE name = ? AND next IS NULL", key):
        return stem
    if _take(index, stem):
        return stem
    number = index.all("SELECT next FROM names WHERE name = ?", key)[0][0] or 2
    while not _take(index, f"{stem}-{number}"):
        number += 1
    index.run("UPDATE names SET next = ? WHERE name = ? AND next IS NOT NULL", number + 1, key)
    return f"{stem}-{number}"


def _take(index: Index, name: str) -> bool:
    return index.run("INSERT OR IGNORE INTO names VALUES (?, 2)", folded(name)) > 0


def _list_folder(index: Index, folder: Path, output: Path) -> None:
    real_output = os.path.realpath(output)

    def is_output(path: str) -> bool:
        return os.path.lexists(os.path.join(path, FOLDER)) or os.path.realpath(path) == real_output

    for inside, error in walk(folder, IMAGE_SUFFIXES, is_output):
        if error is None:
            index.run("INSERT OR IGNORE INTO found VALUES (?)", _place(inside))
        elif inside:
            index.note(f"cannot read {folder / inside}: {first_line(error)}", place=inside)
        else:
            raise FreesamError(f"cannot read {folder}: {first_line(error)}")
    if os.path.realpath(folder) == real_output:
        _drop_results(index, output)
    if not index.all("SELECT 1 FROM found LIMIT 1"):
        raise FreesamError(f"{folder}: the folder holds no images")
    for (place,) in index.stream("SELECT place FROM found ORDER BY place"):
        inside = decode(place).replace("\0", "/")
        _add(index, folder / inside, inside)
    index.run("DELETE FROM found")


def _place(inside: str) -> bytes:
    """Sorts as paths do: by folder, then by name."""
    return encode(inside.replace("/", "\0"))


def _drop_results(index: Index, output: Path) -> None:
    """A job that writes into its input folder must not treat its own masks as inputs when it resumes."""
    for entry in (output / FOLDER).glob("done/*/*.json"):
        with suppress(OSError, ValueError, LookupError, TypeError):  # the ledger repairs a damaged entry
            for name in json.loads(entry.read_bytes())["files"]:
                index.run("DELETE FROM found WHERE place = ?", _place(name))


def _add(index: Index, path: Path, inside: str, *, strip: bool = True) -> None:
    """strip: whether the results' name leaves the suffix out."""
    parts = *inside.split("/")[:-1], PurePosixPath(inside).stem if strip else PurePosixPath(inside).name
    stem = "/".join(re.sub(r"\.\.+", "_", part.lstrip(".")) or "image" for part in parts)
    values = map(encode, (os.path.abspath(path), str(path), inside, stem))
    if index.run("INSERT OR IGNORE INTO files VALUES (NULL, ?, ?, ?, ?)", *values):
        index.run("INSERT OR IGNORE INTO names VALUES (?, NULL)", folded(stem))
