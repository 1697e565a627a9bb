"""Detects a JSON file's format: COCO annotations, a list of rows (such as COCO results) or JSON Lines."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from freesam.errors import FreesamError
from freesam.io.prompts import coco, rows
from freesam.io.prompts.entries import Entry, Note
from freesam.io.prompts.json_stream import JsonStream
from freesam.io.prompts.values import open_text, shown


def read(path: Path) -> Iterator[Entry]:
    with open_text(path) as file:
        stream = JsonStream(file, path.name)
        if stream.peek() == "[":
            numbered = enumerate(stream.elements(), 1)
            yield from _rows(path, ((f"{path.name} entry {n}", value) for n, value in numbered))
            stream.finish()
            return
        has_lines = _has_lines(path)
        if not has_lines and _is_coco(stream):
            yield from coco.read(path)
            return
        file.seek(0)
        if has_lines:
            yield from _rows(path, _lines(file, path.name))
        else:
            yield from _rows(path, _values(JsonStream(file, path.name), path.name))


def _has_lines(path: Path) -> bool:
    """Whether the file looks like JSON Lines: an unindented one-line object that is not the only one."""
    with open_text(path) as file:
        lines = [line for _ in range(20) if (line := file.readline(1 << 16).rstrip())]
    objects = [line for line in lines if line[0] == "{" and line[-1] == "}"]
    return len(objects) > 1 or (len(objects) == 1 and len(lines) == 2 and lines[1][0] == "{")


def _is_coco(stream: JsonStream) -> bool:
    for key in stream.keys():  # noqa: SIM118
        if key.strip().casefold() == "images" and stream.peek() == "[":
            return True
        stream.skip()
    return False


def _lines(lines: Iterable[str], name: str) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(lines, 1):
        if line.strip() and not line.startswith(("#", "//", "```")):
            try:
                value = json.loads(line.strip().lstrip("\ufeff").removesuffix(","))
            except ValueError as error:
                value = Note(f"{name} line {number}: not valid JSON ({getattr(error, 'msg', 'too long')})")
            yield f"{name} line {number}", value


def _values(stream: JsonStream, name: str) -> Iterator[tuple[str, Any]]:
    number = 0
    while stream.peek():
        yield f"{name} entry {(number := number + 1)}", stream.value()


def _rows(path: Path, values: Iterable[tuple[str, Any]]) -> Iterator[Entry]:
    count, known = 0, False
    for origin, value in values:
        count += 1
        if isinstance(value, Note):
            yield value
        elif not isinstance(value, dict):
            yield Note(f"{origin}: {shown(value)} is not an object with an image and a box or a point")
        else:
            fields = rows.fields(value.items())
            known = known or rows.is_header(tuple(fields))
            yield from rows.entries(fields, origin)
    if count and not known:
        raise FreesamError(f'{path}: not a prompt file: it has neither COCO\'s "images" nor {rows.NEEDED}')
