"""Parsing the text, numbers and boxes of any prompt file. The caller adds the location to errors."""

import math
import re
import reprlib
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any

from freesam.errors import FreesamError
from freesam.masks.records import Box, Prompt

DecimalMark = Callable[[], str | None]  # called only for a number such as 1,234; None if it is not known

EITHER_WAY = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}([.,' \u2019\xa0\u202f])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]\d+)?")
_INTEGER = re.compile(r"(0|-?[1-9][0-9]{0,17})(\.0)?")
_UNDECODED = re.compile("[\ud800-\udfff]")
_KINDS: dict[type, str] = {str: "text", list: "a list", dict: "an object"}

shown = reprlib.repr


def need(record: Any, key: str, kind: type = object) -> Any:
    if not isinstance(record, dict) or record.get(key) in (None, ""):
        raise FreesamError(f"{key} is missing")
    if not isinstance(record[key], kind):
        raise FreesamError(f"{key} is {shown(record[key])}, and must be {_KINDS[kind]}")
    return record[key]


def text(value: Any, what: str) -> str:
    if isinstance(value, list | dict):
        raise FreesamError(f"{what} is {shown(value)}, and must be text")
    if _UNDECODED.search(name := str(value).strip()):
        raise FreesamError(f"{what} {shown(name)} is not UTF-8: save the file as UTF-8")
    return name


def identifier(value: Any, what: str) -> int | str:
    """17, 17.0 and "17" are the number. "017" stays text."""
    name = text(int(value) if isinstance(value, float) and value.is_integer() else value, what)
    return int(whole[1]) if (whole := _INTEGER.fullmatch(name)) else name


def number(value: Any, what: str, mark: DecimalMark = lambda: ".") -> float:
    if value is None:
        raise FreesamError(f"{what} is missing")
    plain = _plain(value.strip(), what, mark) if isinstance(value, str) else repr(value)
    try:
        result = float(plain)
    except ValueError:
        raise FreesamError(f"{what} is {shown(value)}, and must be a number") from None
    if not math.isfinite(result):
        kind = "NaN" if math.isnan(result) else "infinite"
        raise FreesamError(f"{what} is {kind}, and must be a finite number")
    return result


def integer(value: Any, what: str) -> int:
    if isinstance(value, Integral) and not isinstance(value, bool):
        return int(value)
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
    centred = a - c / 2, b - d / 2, a + c / 2, b + d / 2
    x0, y0, x1, y1 = corners = {"xyxy": (a, b, c, d), "xywh": (a, b, a + c, b + d), "cxcywh": centred}[layout]
    if not (x0 < x1 < math.inf and y0 < y1 < math.inf):
        kind = "inverted" if x1 < x0 or y1 < y0 else "empty" if x1 == x0 or y1 == y0 else "infinite"
        rule = f"{names[2]} and {names[3]} must be above 0"
        if layout == "xyxy":
            rule = f"{names[0]} must be below {names[2]}, and {names[1]} below {names[3]}"
        raise FreesamError(f"box {a:g},{b:g},{c:g},{d:g} is {kind}: {rule}")
    return corners


def bounds(xs: Sequence[float], ys: Sequence[float]) -> Box:
    """The box around a polygon."""
    return box([min(xs), min(ys), max(xs), max(ys)], "xyxy", ("left", "top", "right", "bottom"))


def normalized_part(prompt: Prompt) -> str | None:
    """The error, if it is not in pixels. A normalized box may reach past 1, and 0,0,1,1 is a real pixel."""
    points = [value for x, y, _ in prompt.points for value in (x, y)]
    for name, values, limit in (("box", prompt.box or (), 2), ("point", points, 1)):
        if not prompt.relative and any(value % 1 for value in values) and max(values) <= limit:
            place = ",".join(f"{value:g}" for value in values)
            return f"{name} {place} looks like normalized coordinates (0 to 1): give pixels"
    return None


def require_size(found: tuple[int, ...], stated: tuple[int, int] | None, what: str) -> None:
    """Sizes are a height and a width. what: the words before the stated size."""
    if stated and stated != found:
        cause = "; a tool may have ignored its EXIF rotation: if the boxes are upright, swap the stated sizes"
        sizes = f"the upright image is {found[1]} x {found[0]}, but {what} {stated[1]} x {stated[0]}"
        raise FreesamError(sizes + cause * (stated == found[::-1]))


def image_size(height: Any, width: Any) -> tuple[int, int] | None:
    """Tools leave a size that they do not know blank, or write 0."""
    stated = (height, "the image's height"), (width, "the image's width")
    height, width = (integer(number(value or 0, what), what) for value, what in stated)
    return (height, width) if height and width else None
