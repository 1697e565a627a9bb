"""A job's image files, and the names of their results."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath

from freesam.errors import FreesamError, first_line
from freesam.io.files import is_image_name, left_out, no_images, reason_to_leave_out
from freesam.io.scratch import decode, encode
from freesam.io.walking import walk
from freesam.jobs.inputs.index import Index, folded
from freesam.jobs.records import FOLDER, Records
from freesam.jobs.work import Inputs

# All that a job of format version 1 listed, and all that is cut from the name of an image in memory.
_SUFFIXES_V1 = {".avif", ".bmp", ".gif", ".heic", ".heif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"}
_IN_OUTPUT = "for lying in a job's output folder"
_NEW_FORMAT = "in a format that this job did not list when it began, for having another image's name"


def list_files(index: Index, inputs: Inputs, output: Path, *, version_1: bool = False) -> None:
    """version_1: list the files of other formats last, so that none takes an image's name or number."""
    if isinstance(inputs, Mapping):
        for name in inputs:
            _add(index, Path(name), name, strip=Path(name).suffix.lower() in _SUFFIXES_V1)
        return
    for path in inputs:
        if os.path.isdir(path):
            _list_folder(index, path, output, version_1)
        else:
            _add(index, path, path.name)
    query = "SELECT path, inside FROM left_out WHERE reason = ? ORDER BY id"
    for late, inside in index.stream(query, _NEW_FORMAT):
        # Beside a.jpg, a.jfif would also make the prompts for `a` ambiguous.
        if not index.all("SELECT 1 FROM names WHERE name = ?", folded(stem_of(decode(inside)))):
            _add(index, Path(decode(late)), decode(inside), reserve=False)
    for note in _left_out(index):
        index.note(note, problem=False)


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


def _list_folder(index: Index, folder: Path, output: Path, version_1: bool) -> None:
    outputs, has_images = _search(index, folder, output), False
    for (place,) in index.stream("SELECT place FROM found ORDER BY place"):
        inside = decode(place).replace("\0", "/")
        path = folder / inside
        reason = _IN_OUTPUT if inside.startswith(outputs) else reason_to_leave_out(inside)
        has_images |= reason is None
        if reason is None and version_1 and path.suffix.lower() not in _SUFFIXES_V1:
            reason = _NEW_FORMAT
        if reason is None:
            _add(index, path, inside)
        else:
            values = map(encode, (os.path.abspath(path), str(path), inside))
            index.run("INSERT OR IGNORE INTO left_out VALUES (NULL, ?, ?, ?, ?)", *values, reason)
    if not has_images:
        raise no_images(folder, _left_out(index, below=folder))
    index.run("DELETE FROM found")


def _search(index: Index, folder: Path, output: Path) -> tuple[str, ...]:
    """Fill the table `found` with all that looks like an image and is not a job's result.

    Returns the subfolders that are a job's output folder, each with a final /.
    """
    real_output, outputs = os.path.realpath(output), list[str]()

    def skip(path: str) -> bool:
        if os.path.lexists(os.path.join(path, FOLDER)) or os.path.realpath(path) == real_output:
            outputs.append(f"{Path(path).relative_to(folder).as_posix()}/")
        return os.path.basename(path) == FOLDER

    for inside, error in walk(folder, lambda path: is_image_name(os.path.basename(path)), skip, hidden=True):
        if error is None:
            index.run("INSERT OR IGNORE INTO found VALUES (?)", _place(inside))
        elif not inside:
            raise FreesamError(f"cannot read {folder}: {first_line(error)}")
        elif "/." not in f"/{inside}" and not inside.startswith(tuple(outputs)):
            index.note(f"cannot read {folder / inside}: {first_line(error)}", place=inside)
    # A job that writes into its input folder must not take its own masks for inputs when it resumes.
    for prefix in [*outputs, ""] if os.path.realpath(folder) == real_output else outputs:
        for record in Records(folder / prefix):
            for name in record.files:
                index.run("DELETE FROM found WHERE place = ?", _place(prefix + name))
    return tuple(outputs)


def _place(inside: str) -> bytes:
    """Sorts as paths do: by folder, then by name."""
    return encode(inside.replace("/", "\0"))


def _left_out(index: Index, below: Path | None = None) -> Iterator[str]:
    """A line for each reason. A file that another input lists does not count."""
    start = b"" if below is None else encode(os.path.join(os.path.abspath(below), ""))
    query = """SELECT count(*), reason, path, min(id) FROM left_out
        WHERE absolute BETWEEN ? AND ? AND absolute NOT IN (SELECT absolute FROM files) GROUP BY reason"""
    for count, reason, first, _ in index.all(query, start, start + b"\xff"):
        yield left_out(count, reason, decode(first))


def _add(index: Index, path: Path, inside: str, *, strip: bool = True, reserve: bool = True) -> None:
    """reserve: keep an earlier file from getting this one's name as its `stem-2`."""
    stem = stem_of(inside, strip=strip)
    values = map(encode, (os.path.abspath(path), str(path), inside, stem))
    if index.run("INSERT OR IGNORE INTO files VALUES (NULL, ?, ?, ?, ?)", *values) and reserve:
        index.run("INSERT OR IGNORE INTO names VALUES (?, NULL)", folded(stem))


def stem_of(inside: str, *, strip: bool = True) -> str:
    """The name that a file's results should have. strip: whether it leaves the suffix out."""
    parts = *inside.split("/")[:-1], PurePosixPath(inside).stem if strip else PurePosixPath(inside).name
    return "/".join(re.sub(r"\.\.+", "_", part.lstrip(".")) or "image" for part in parts)
