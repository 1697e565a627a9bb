"""Turning a table row or a JSON object into a prompt, by its column names."""

import functools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from freesam.errors import FreesamError
from freesam.io.prompts.entries import Entry, Image, Note, Row
from freesam.io.prompts.values import DecimalMark, box, identifier, integer, number, shown, text
from freesam.masks.records import Box, Point, Prompt

Fields = dict[str, Any]

NEEDED = "image with x0,y0,x1,y1 or x,y,width,height or bbox or x,y"

# Names are normalized by `column`, and the first one that a row has a value for is used.
_PATHS = (
    "imagepath",
    "filepath",
    "imgpath",
    "filename",
    "imagename",
    "imagefile",
    "imgname",
    "image",
    "file",
)
_IMAGE = (*_PATHS, "path", "img", "imageid")
_CATEGORY = ("category", "categoryname", "classname", "labelname", "class", "name")
_CATEGORY_ID = ("categoryid", "classid", "cls")
_ID = ("id", "objectid", "annotationid", "instanceid", "promptid")
_SCORE = ("score", "confidence", "conf")
_BOX_COLUMNS = [
    (layout, tuple(f"{prefix}{name}" for name in names.split()))
    for prefix in ("", "bbox", "box")
    for layout, choices in {
        "xyxy": [
            "x0 y0 x1 y1",
            "x1 y1 x2 y2",
            "xmin ymin xmax ymax",
            "minx miny maxx maxy",
            "left top right bottom",
        ],
        "xywh": [
            f"{xy} {wh}"
            for xy in ("x y", "left top", "xmin ymin", "x0 y0", "x1 y1")
            for wh in ("w h", "width height")
        ],
        "cxcywh": [
            f"{xy} {wh}"
            for xy in ("cx cy", "xcenter ycenter", "centerx centery")
            for wh in ("w h", "width height")
        ],
    }.items()
    for names in choices
]
_BOX_LISTS = {"bbox": "xywh", "xywh": "xywh", "box": "xyxy", "xyxy": "xyxy"}
_CORNER_NAMES = {"xywh": ("x", "y", "width", "height"), "xyxy": ("x0", "y0", "x1", "y1")}
_POINT_COLUMNS = (("pointx", "pointy"), ("px", "py"), ("x", "y"))
_POINT_LISTS = ("points", "point", "pointcoords")
_LABELS = dict.fromkeys(("1", "true", "yes", "foreground", "fg", "positive"), 1)
_LABELS |= dict.fromkeys(("0", "false", "no", "background", "bg", "negative"), 0)

NUMERIC = {
    *_SCORE,
    *(n for _, names in _BOX_COLUMNS for n in names),
    *(n for xy in _POINT_COLUMNS for n in xy),
}
KNOWN = {*NUMERIC, *_IMAGE, *_CATEGORY, *_CATEGORY_ID, *_ID, *_BOX_LISTS, *_POINT_LISTS, "label"}


@functools.lru_cache(1024)
def column(name: str) -> str:
    """Without case, punctuation or unit: "X min (px)" is xmin."""
    return re.sub(r"[(\[](px|pixels?)[)\]]|[\W_]", "", name.casefold())


def fields(pairs: Iterable[tuple[str, Any]]) -> Fields:
    """By column, with None for what is blank."""
    row: Fields = {}
    for name, value in pairs:
        if isinstance(value, dict) and column(name) in _BOX_LISTS:
            row |= {f"box{key}": inner for key, inner in fields(value.items()).items()}
        else:
            value = value.strip() if isinstance(value, str) else value
            row[column(name)] = None if value in ("", []) else value
    return row


def is_header(names: tuple[str, ...]) -> bool:
    has_point = any(x in names and y in names for x, y in _POINT_COLUMNS)
    has_list = any(name in names for name in (*_BOX_LISTS, *_POINT_LISTS))
    return any(name in names for name in _IMAGE) and (has_point or has_list or bool(_box_columns(names)))


def entries(row: Fields, origin: str, mark: DecimalMark = lambda: ".") -> Iterator[Entry]:
    """A row with an image and empty coordinates is an image without prompts."""
    try:
        if (image := _first(row, _IMAGE)) is None or isinstance(image, list | dict):
            raise FreesamError("it names no image")
        key = image if isinstance(image, str) else str(identifier(image, "image"))
        is_id = _first(row, _IMAGE[:-1]) is None
        image_id = (image if isinstance(image, str) else identifier(image, "image")) if is_id else None
        yield Image(key, key, origin, image_id)
        if (prompt := _prompt(row, origin, mark)) is not None:
            yield Row(key, prompt, joins=prompt.id is not None)
    except FreesamError as error:
        yield Note(f"{origin}: {error}")


def _first(row: Fields, names: Iterable[str]) -> Any:
    for name in names:
        if (value := row.get(name)) is not None:
            return value
    return None


@functools.lru_cache(64)
def _box_columns(present: tuple[str, ...]) -> tuple[str, tuple[str, ...]] | None:
    return next(((layout, names) for layout, names in _BOX_COLUMNS if set(names) <= set(present)), None)


def _prompt(row: Fields, origin: str, mark: DecimalMark) -> Prompt | None:
    corners, used = _box(row, mark)
    category, label = _first(row, _CATEGORY), _first(row, ("label", "labels"))
    places, labels = _places(row, used), _first(row, ("pointlabel", "pointlabels"))
    if corners is None and not places:
        if not is_header(tuple(row)):
            raise FreesamError(f"it has no box or point: a prompt needs {NEEDED}")
        if category is not None or label is not None or _first(row, _CATEGORY_ID) is not None:
            raise FreesamError("its coordinates are missing")
        return None
    # "label" is a point's 1 or 0 to some tools, and the category to others.
    is_name = isinstance(label, str) and label.casefold() not in _LABELS and re.search(r"[^\W\d]", label)
    if places and labels is None and not (is_name and category is None):
        labels = label
    elif category is None:
        category = label
    key, category_id, score = _first(row, _ID), _first(row, _CATEGORY_ID), _first(row, _SCORE)
    return Prompt(
        corners,
        _points(places, labels, mark),
        id=None if key is None else identifier(key, "id"),
        category_id=None if category_id is None else integer(category_id, "category_id"),
        category=None if category is None else text(category, "the category"),
        score=None if score is None else _score(score),
        origin=origin,
    )


def _score(value: Any) -> float:
    if isinstance(value, str) and value.endswith("%"):
        return round(number(value[:-1].replace(",", "."), "score") / 100, 12)
    return number(value.replace(",", ".") if isinstance(value, str) else value, "score")


def _box(row: Fields, mark: DecimalMark) -> tuple[Box | None, tuple[str, ...]]:
    """The row's box, and the columns that it came from."""
    used: tuple[str, ...]
    if listed := next((name for name in _BOX_LISTS if row.get(name) is not None), None):
        layout, used = _BOX_LISTS[listed], (listed,)
        corners = box(_list(row[listed]), layout, _CORNER_NAMES[layout])
    elif columns := _box_columns(tuple(row)):
        layout, used = columns
        if _first(row, used[2:] if used[0] == "x" else used) is None:  # x and y alone are a point
            return None, ()
        corners = box([row[name] for name in used], layout, used, mark)
    else:
        if any(name in row for name in ("w", "h")) or ("width" in row) != ("height" in row):
            raise FreesamError("a box needs all of x, y, width and height")
        return None, ()
    if max(corners) <= 1 and not all(corner.is_integer() for corner in corners):
        raise FreesamError("the box lies within one pixel: give pixels, not normalized coordinates (0 to 1)")
    return corners, used


def _list(value: Any) -> Any:
    """A table's cell may hold "[1, 2]", "(1, 2)" or "1 2"."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value.replace("(", "[").replace(")", "]"))
    except ValueError:
        return re.split(r"\s*;\s*" if ";" in value else r"[,\s]+", value.strip("[]() "))


def _places(row: Fields, used: tuple[str, ...]) -> list[Any]:
    if (listed := _list(_first(row, _POINT_LISTS))) is not None:
        return (
            listed if isinstance(listed, list) and listed and isinstance(listed[0], list | dict) else [listed]
        )
    for x, y in _POINT_COLUMNS:
        if x not in used and _first(row, (x, y)) is not None:
            return [[row.get(x), row.get(y)]]
    return []


def _points(places: list[Any], labels: Any, mark: DecimalMark) -> tuple[Point, ...]:
    if not places:
        return ()
    labels = (
        [1] * len(places)
        if labels is None
        else _list(labels)
        if len(places) > 1 or "[" in str(labels)
        else labels
    )
    labels = labels if isinstance(labels, list) else [labels] * len(places)
    if len(labels) != len(places):
        raise FreesamError(f"it has {len(places)} points but {len(labels)} labels")
    points = []
    for place, label in zip(places, labels, strict=True):
        if isinstance(place, dict):
            place = fields(place.items())
            place = [place.get("x"), place.get("y"), place.get("label", label)]
        if not isinstance(place, list) or len(place) not in (2, 3):
            raise FreesamError(f"the point is {shown(place)}, and must be x, y or x, y, label")
        x, y, label = [*place, label][:3]
        if (side := _LABELS.get(re.sub(r"[.,]0+$", "", str(label).casefold()))) is None:
            raise FreesamError(
                f"the point's label is {shown(label)}, and must be 1 (object) or 0 (background)"
            )
        points.append((number(x, "x", mark), number(y, "y", mark), side))
    return tuple(points)
