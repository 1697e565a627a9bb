"""Parsing the text, numbers and boxes of any prompt file. The caller adds the location to errors."""

import json
import math
import re
import reprlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TextIO

from freesam.errors import FreesamError
from freesam.masks.records import Box

DecimalMark = Callable[[], str | None]  # called only for a number such as 1,234; None if it is not known

EITHER_WAY = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}([.,' \u2019\xa0\u202f])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]\d+)?")
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_UNDECODED = re.compile("[\ud800-\udfff]")

shown = reprlib.repr


def open_text(path: Path) -> TextIO:
    """Bytes that are not UTF-8 are kept as Python keeps them in file names, so that they match."""
    with path.open("rb") as file:
        encoding = json.detect_encoding(file.read(4))
    return path.open(encoding=encoding, errors="surrogateescape")


def is_undecoded(value: str) -> bool:
    return _UNDECODED.search(value) is not None


def text(value: Any, what: str) -> str:
    if isinstance(value, list | dict):
        raise FreesamError(f"{what} is {shown(value)}, and must be text")
    if is_undecoded(name := str(value).strip()):
        raise FreesamError(f"{what} {shown(name)} is not UTF-8: save the file as UTF-8")
    return name


def identifier(value: Any, what: str) -> int | str:
    """17, 17.0 and "17" are the number. "017" stays text."""
    name = text(int(value) if isinstance(value, float) and value.is_integer() else value, what)
    return int(name) if _INTEGER.fullmatch(name) else name


def number(value: Any, what: str, mark: DecimalMark = lambda: ".") -> float:
    if value is None:
        raise FreesamError(f"{what} is missing")
    try:
        if isinstance(value, bool):
            raise TypeError
        result = float(_plain(value.strip(), what, mark) if isinstance(value, str) else value)
    except FreesamError:
        raise
    except (TypeError, ValueError, OverflowError):
        raise FreesamError(f"{what} is {shown(value)}, and must be a number") from None
    if not math.isfinite(result):
        raise FreesamError(
            f"{what} is {'NaN' if math.isnan(result) else 'infinite'}, and must be a finite number"
        )
    return result


def integer(value: Any, what: str) -> int:
    if type(value) is int:
        return value
    if not (result := number(value, what)).is_integer():
        raise FreesamError(f"{what} is {shown(value)}, and must be a whole number")
    return int(result)


def _plain(value: str, what: str, mark: DecimalMark) -> str:
    """Rewrite a number with locale separators so that `float` accepts it."""
    value = value.replace("\u2212", "-")
    if EITHER_WAY.fullmatch(value):
        if (decimal := mark()) is None:
            choices = f"{value[:-4]}{value[-3:]} or {value}0"
            raise FreesamError(f"{what} is {value}, which may be thousands or a fraction: write {choices}")
        if decimal not in value:
            return value[:-4] + value[-3:]
    elif grouped := _GROUPED.fullmatch(value):
        value = value.replace(grouped[1], "")
    return value.replace(",", ".")


def box(values: Any, layout: str, names: Sequence[str], mark: DecimalMark = lambda: ".") -> Box:
    """`layout` is xyxy, xywh (from the top left corner) or cxcywh (about the centre)."""
    if not isinstance(values, list) or len(values) != 4:
        raise FreesamError(f"the box is {shown(values)}, and must be four numbers: {', '.join(names)}")
    a, b, c, d = (number(value, name, mark) for value, name in zip(values, names, strict=True))
    if layout == "xyxy":
        corners = a, b, c, d
    else:
        corners = (a, b, a + c, b + d) if layout == "xywh" else (a - c / 2, b - d / 2, a + c / 2, b + d / 2)
    x0, y0, x1, y1 = corners
    if not (x0 < x1 < math.inf and y0 < y1 < math.inf):
        kind = "inverted" if x1 < x0 or y1 < y0 else "empty" if x1 == x0 or y1 == y0 else "infinite"
        rule = f"{names[2]} and {names[3]} must be above 0"
        if layout == "xyxy":
            rule = f"{names[0]} must be below {names[2]}, and {names[1]} below {names[3]}"
        raise FreesamError(f"box {a:g},{b:g},{c:g},{d:g} is {kind}: {rule}")
    return corners
