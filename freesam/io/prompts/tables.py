"""CSV, as spreadsheets save it."""

import csv
import functools
import re
from collections.abc import Iterator
from itertools import islice

from freesam.errors import FreesamError
from freesam.io.prompts import rows
from freesam.io.prompts.columns import column
from freesam.io.prompts.entries import Entry, Note, Source, or_note
from freesam.io.prompts.values import EITHER_WAY

_TITLE_LINES = 50
_FRACTION = re.compile(r"[+-]?(?:[\d.]*(,)|[\d,]*(\.))\d+")


def read(source: Source) -> Iterator[Entry]:
    start, delimiter, names = _header(source)
    if twice := [name for name in names if name in rows.KNOWN and names.count(name) > 1]:
        raise FreesamError(f"{source.name} line {start}: two columns are named {twice[0]}: rename one")

    def numbers(cells: list[str]) -> list[str]:
        return [cell for name, cell in zip(names, cells, strict=False) if name in rows.NUMERIC]

    @functools.cache
    def decimal_mark() -> str | None:
        """The decimal mark that the unambiguous numbers agree on."""
        cells = (cell for _, cells in records(source, start, delimiter) for cell in numbers(cells))
        fractions = (_FRACTION.fullmatch(cell) for cell in cells if not EITHER_WAY.fullmatch(cell))
        marks = {fraction[1] or fraction[2] for fraction in fractions if fraction}
        return marks.pop() if len(marks) == 1 else None

    for origin, cells in records(source, start, delimiter):
        if any(cells[len(names) :]) or len(cells) == 1:
            fix = ": put quotes around a value with a comma" * (delimiter == "," and len(cells) > len(names))
            yield Note(f"{origin}: the header has {len(names)} columns, and this row {len(cells)}{fix}")
        elif column(cells[0]) != names[0] or tuple(map(column, cells)) != names:  # joined files repeat it
            # Except between semicolons, "." is the decimal mark until the file shows otherwise.
            has_points = delimiter != ";" and "," not in "".join(numbers(cells))
            mark = (lambda: decimal_mark() or ".") if has_points else decimal_mark
            row = dict(zip(names, cells + [""] * len(names), strict=False))
            yield from or_note(rows.entries(row, origin, source, mark), origin)


def _header(source: Source) -> tuple[int, str, tuple[str, ...]]:
    """The header's line, the delimiter and the columns."""
    with source.open() as file:
        lines = [file.readline(1 << 16) for _ in range(_TITLE_LINES)]
    for number, line in enumerate(lines, 1):
        if re.match(r'\s*(\[\s*\{|\{\s*("|$))', line):
            raise FreesamError(f"{source.name}: not valid JSON: remove what comes before line {number}")
        for delimiter in ",;\t| ":
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            if rows.recognises(dict.fromkeys(cells)):
                return number, delimiter, tuple(map(column, cells))
    hint = "; save a workbook as CSV" * lines[0].startswith("PK\x03\x04")
    raise FreesamError(f"{source.path}: not a prompt file: no row names the columns {rows.NEEDED}{hint}")


def records(source: Source, start: int, delimiter: str) -> Iterator[tuple[str, list[str]]]:
    """The rows after line `start` that are not blank, each with its origin."""
    limit, line = csv.field_size_limit(2**31 - 1), start + 1  # a cell may hold a mask
    try:
        with source.open() as file:
            lines = islice(file, start, None)
            reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
            for record in reader:
                if any(_holds_rows(cell, delimiter, len(record)) for cell in record if "\n" in cell):
                    raise csv.Error("a quote is not closed")
                if any(cells := [cell.strip() for cell in record]):
                    yield f"{source.name} line {line}", cells
                line = start + reader.line_num + 1
    except csv.Error as error:
        raise FreesamError(f"{source.name} line {line}: not valid CSV ({error}): check its quotes") from None
    finally:
        csv.field_size_limit(limit)


def _holds_rows(cell: str, delimiter: str, columns: int) -> bool:
    """A stray quote that a later row closes takes whole rows into one cell."""
    return cell[0] not in "[{" and cell.count(delimiter) == cell.count("\n") * (columns - 1)
