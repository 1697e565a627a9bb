"""The names of a row's fields, and the box that they describe."""

import functools
import json
import re
from collections.abc import Iterable
from itertools import product
from typing import Any

from freesam.errors import FreesamError
from freesam.io.prompts.values import DecimalMark, bounds, box, number, shown
from freesam.masks.records import Box

Fields = dict[str, Any]  # by `column`, with None for what is blank

_LAYOUTS = dict.fromkeys(("x0 y0 x1 y1", "x1 y1 x2 y2", "xmin ymin xmax ymax", "minx miny maxx maxy"), "xyxy")
_LAYOUTS["left top right bottom"] = "xyxy"
_POSITIONS = dict.fromkeys(("x y", "left top", "xmin ymin", "x0 y0", "x1 y1"), "xywh")
_POSITIONS |= dict.fromkeys(("cx cy", "xcenter ycenter", "centerx centery"), "cxcywh")
_LAYOUTS |= {f"{xy} {wh}": _POSITIONS[xy] for xy, wh in product(_POSITIONS, ("w h", "width height"))}
BOX_COLUMNS = {
    tuple(prefix + name for name in names.split()): _LAYOUTS[names]
    for prefix, names in product(("", "bbox", "box"), _LAYOUTS)
}
BOX_LISTS = {"bbox": "xywh", "xywh": "xywh", "box": "xyxy", "xyxy": "xyxy"}
POINT_COLUMNS = (("pointx", "pointy"), ("px", "py"), ("x", "y"))
COORDINATES = {name for names in (*BOX_COLUMNS, *POINT_COLUMNS) for name in names}
_ANGLE = re.compile(r"(b?box|obb|image)?(rotation|angle|theta|rot)(angle)?(in)?(deg(rees?)?|rad(ians?)?)?|r")
_PARTS = {"xyxy": "x0 y0 x1 y1", "xywh": "x y width height", "cxcywh": "cx cy width height"}
_LAYOUT_NAMES = {"0": "xyxy", "1": "xywh", "pascalvoc": "xyxy", "coco": "xywh"}  # Detectron2, Albumentations
_LAYOUT_NAMES |= dict.fromkeys(("yolo", "center", "centre"), "cxcywh")
_LAYOUT_FIELD = re.compile(r"(b?box|coord\w*)(format|mode|type|layout|anchor|origin)|format|anchor|origin")
_LIKE_LAYOUT = re.compile(r"[cxywhltrb]{4,6}n?|pascalvoc|coco|yolo|cent(er|re)|bottomleft")


@functools.lru_cache(1024)
def column(name: str) -> str:
    """Without case, punctuation or unit: "X min (px)" is xmin. "X (%)" is not x."""
    plain = re.sub(r"[(\[](px|pixels?)[)\]]|[\W_]", "", name.casefold())
    return f"{plain}%" if "%" in name and plain in (*COORDINATES, *BOX_LISTS) else plain


def fields(pairs: Iterable[tuple[str, Any]]) -> Fields:
    row: Fields = {}
    for name, value in pairs:
        if isinstance(value, dict) and column(name) in BOX_LISTS:
            row |= {f"box{key}": inner for key, inner in fields(value.items()).items()}
        else:
            value = value.strip() if isinstance(value, str) else value
            row[column(name)] = None if value in ("", []) else value
    return row


def first(row: Fields, *names: str) -> Any:
    return next((row[name] for name in names if row.get(name) is not None), None)


def as_list(value: Any) -> Any:
    """A table's cell may hold "[1, 2]", "(1, 2)" or "1 2"."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value.replace("(", "[").replace(")", "]"))
    except ValueError:
        return re.split(r"\s*;\s*" if ";" in value else r"[,\s]+", value.strip("[]() "))


@functools.lru_cache(64)
def box_columns(present: tuple[str, ...]) -> tuple[str, ...]:
    return next((names for names in BOX_COLUMNS if set(names) <= set(present)), ())


def stated_layout(row: Fields) -> str | None:
    """Most of these fields count only if their value names a layout: "format" may be the image's."""
    values = (row[name] for name in filter(_LAYOUT_FIELD.fullmatch, row))
    if (stated := first(row, "boxformat", "bboxformat", "boxmode", "bboxmode")) is None:
        stated = next((value for value in values if _LIKE_LAYOUT.fullmatch(column(str(value)))), None)
    if stated is None:
        return "cxcywh" if "x" in row and "predictiontype" in row else None  # Roboflow's
    name = column(str(stated)).removeprefix("boxmode").removesuffix("abs")
    if (layout := _LAYOUT_NAMES.get(name, name)) not in _PARTS:
        raise FreesamError(f"the box format is {shown(stated)}, and must be xyxy, xywh or cxcywh, in pixels")
    return layout


def read_box(row: Fields, mark: DecimalMark = lambda: ".") -> tuple[Box | None, tuple[str, ...]]:
    """The row's box, and the columns that it came from."""
    listed = next((name for name in BOX_LISTS if row.get(name) is not None), None)
    used = (listed,) if listed else box_columns(tuple(row))
    if first(row, *(used[2:] if "x" in used else used)) is None:  # x and y alone are a point
        return None, ()
    for name in filter(_ANGLE.fullmatch, row):
        if row[name] and (name != "r" or "w" in used) and number(row[name], name):  # r as in xywhr
            raise FreesamError(f"its {name} is {row[name]}: give the upright box around the object instead")
    usual = BOX_LISTS[listed] if listed else BOX_COLUMNS[used]
    layout = stated_layout(row) or usual
    if listed:
        return box(as_list(row[listed]), layout, _PARTS[layout].split()), used
    if layout != usual and (layout == "xyxy" or not used[0].endswith("x")):
        raise FreesamError(f"its box format is {layout}, but its columns are {', '.join(used)}")
    prefix = used[0][:-2]
    numbered = [n for n in "012345678" if used[2][-1].isdigit() and row.get(f"{prefix}x{n}") is not None]
    if len(numbered) > 2:  # the corners of a rotated box
        xs, ys = ([number(row.get(prefix + axis + n), axis + n, mark) for n in numbered] for axis in "xy")
        return bounds(xs, ys), used
    return box([row[name] for name in used], layout, used, mark), used
