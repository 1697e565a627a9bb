"""The objects of a JSON file: a list of them, one on each line, or one alone."""

import json
import re
from collections.abc import Callable, Iterator
from itertools import count, islice
from typing import Any

from freesam.io.prompts.entries import Entry, Note, Source, or_note
from freesam.io.prompts.json_stream import JsonStream
from freesam.io.prompts.values import shown

_TWO_LINES = re.compile(r'\s*\{.*[^\s{\[,:] *\n\s*[^\s,\]}"]')

RecordReader = Callable[[dict[str, Any], str, Source], Iterator[Entry]]  # of an object and its origin


def read(source: Source, entries: RecordReader) -> Iterator[Entry]:
    for origin, record in records(source):
        if isinstance(record, dict):
            yield from or_note(entries(record, origin, source), origin)
        else:
            yield record if isinstance(record, Note) else Note(f"{origin}: {shown(record)} is not an object")


def has_lines(source: Source) -> bool:
    """Whether the first line holds an object, perhaps a damaged one, that the second does not continue."""
    with source.open() as file:
        lines = (line for line in iter(lambda: file.readline(1 << 20), "") if line.strip())
        return _TWO_LINES.match("".join(islice(lines, 2))) is not None


def records(source: Source) -> Iterator[tuple[str, Any]]:
    """Each value with its origin. A line that is not JSON is a Note."""
    with source.open() as file:
        stream = JsonStream(file, source.name)
        origins = (f"{source.name} entry {number}" for number in count(1))
        if has_lines(source):
            numbered = ((f"{source.name} line {n}", line) for n, line in enumerate(file, 1) if line.strip())
            yield from ((origin, _parsed(line, origin)) for origin, line in numbered)
        while start := stream.peek():
            for value in stream.elements() if start == "[" else [stream.value()]:
                yield next(origins), value


def _parsed(line: str, origin: str) -> Any:
    try:
        return json.loads(line.lstrip("\ufeff"))
    except ValueError as error:
        return Note(f"{origin}: not valid JSON ({getattr(error, 'msg', 'a number is too long')})")
