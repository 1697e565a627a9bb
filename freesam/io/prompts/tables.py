"""CSV, as spreadsheets save it."""

import csv
import functools
import re
from collections.abc import Iterator
from pathlib import Path

from freesam.errors import FreesamError
from freesam.io.prompts import rows
from freesam.io.prompts.entries import Entry, Note
from freesam.io.prompts.values import EITHER_WAY, open_text

_TITLE_LINES = 50
_FRACTION = re.compile(r"[+-]?[\d.,]*([.,])\d+")


def read(path: Path) -> Iterator[Entry]:
    start, delimiter, names = _header(path)
    if twice := [name for name in names if name in rows.KNOWN and names.count(name) > 1]:
        problem = f"two columns are named {twice[0]}: rename or remove one"
        raise FreesamError(f"{path.name} line {start}: {problem}")

    @functools.cache
    def decimal_mark() -> str | None:
        """The decimal mark of the first unambiguous number."""
        for _, cells in _records(path, start, delimiter):
            for name, cell in zip(names, cells, strict=False):
                fraction = (
                    name in rows.NUMERIC and not EITHER_WAY.fullmatch(cell) and _FRACTION.fullmatch(cell)
                )
                if fraction and cell.count(fraction[1]) == 1:
                    return fraction[1]
        return None

    for line, cells in _records(path, start, delimiter):
        origin = f"{path.name} line {line}"
        if rows.column(cells[0]) == names[0] and tuple(map(rows.column, cells)) == names:
            continue  # files were joined, each with its header
        if cells[0].startswith("#") and not any(cells[1:]):
            continue
        if any(cells[len(names) :]) or len(cells) == 1:
            fix = ": put quotes around a value with a comma" * (delimiter == "," and len(cells) > len(names))
            yield Note(f"{origin}: the header has {len(names)} columns, and this row {len(cells)}{fix}")
            continue
        row = rows.fields(zip(names, cells + [""] * len(names), strict=False))
        # Unless cells are separated by semicolons, "." is the decimal mark until the file shows otherwise.
        has_points = delimiter != ";" and not any(
            "," in str(row[name]) for name in names if name in rows.NUMERIC
        )
        yield from rows.entries(row, origin, (lambda: decimal_mark() or ".") if has_points else decimal_mark)


def _header(path: Path) -> tuple[int, str, tuple[str, ...]]:
    """The header's line, the delimiter and the columns."""
    with open_text(path) as file:
        lines = [file.readline(1 << 16) for _ in range(_TITLE_LINES)]
    for number, line in enumerate(lines, 1):
        for delimiter in ",;\t| ":
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            if rows.is_header(names := tuple(map(rows.column, cells))):
                return number, delimiter, names
    hint = ""
    if lines[0].startswith("PK\x03\x04"):
        hint = "; save a workbook as CSV"
    elif re.fullmatch(r"\d+( +[\d.e-]+){4,}\s*", lines[0]):
        hint = "; for YOLO labels, give their folder"
    raise FreesamError(
        f"{path}: not a prompt file: it is not JSON, and no row names the columns {rows.NEEDED}{hint}"
    )


def _records(path: Path, start: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """The rows after the header that are not blank, each with its first line."""
    with open_text(path) as file:
        for _ in range(start):
            file.readline()
        reader, line = csv.reader(file, delimiter=delimiter, skipinitialspace=True), start + 1
        try:
            for record in reader:
                if any(cells := [cell.strip() for cell in record]):
                    if _swallows_rows(cells[-1], delimiter):
                        raise csv.Error("a quote is not closed")
                    yield line, cells
                line = start + reader.line_num + 1
        except csv.Error as error:
            raise FreesamError(
                f"{path.name} line {line}: not valid CSV ({error}): check its quotes"
            ) from None


def _swallows_rows(cell: str, delimiter: str) -> bool:
    """An open quote makes one cell of the rest of the file. csv's strict mode would also refuse `"a" ,`."""
    _, *lines = cell.splitlines() or [""]
    return delimiter != " " and bool(lines) and lines[-1].count(delimiter) >= 2
