"""Our own format: a table row or a JSON object, read by its column names. COCO's results are such rows."""

import re
from collections.abc import Iterator
from typing import Any

from freesam.errors import FreesamError
from freesam.io.prompts import columns, values
from freesam.io.prompts.columns import BOX_LISTS, POINT_COLUMNS, Fields, as_list, fields, first
from freesam.io.prompts.entries import Entry, Image, Row, Source
from freesam.io.prompts.values import DecimalMark, identifier, image_size, integer, number, shown, text
from freesam.masks.records import Box, Point, Prompt

NEEDED = "image with x0,y0,x1,y1 or x,y,width,height or bbox or x,y, in pixels"

# The first of its names that a row has a value for is used.
_PATHS = ("imagepath", "filepath", "imgpath", "filename", "imagename", "imagefile", "imgname")
_IMAGE = (*_PATHS, "image", "file", "path", "img", "imageid")
_CATEGORY = ("category", "categoryname", "classname", "labelname", "class", "name")
_CATEGORY_ID = ("categoryid", "classid", "cls")
_ID = ("id", "objectid", "annotationid", "instanceid", "promptid")
_SCORE = ("score", "confidence", "conf")
_WHOLE = ("image", "img", "original", "orig", "frame", "source")
_HEIGHT = [whole + side for whole in _WHOLE for side in ("height", "h")]
_WIDTH = [whole + side for whole in _WHOLE for side in ("width", "w")]
_SIDES = [whole + size for whole in _WHOLE for size in ("size", "shape")]
_UNIT = ("unit", "units", "boxunit", "bboxunit")
_POINT_LISTS = ("points", "point", "pointcoords")
_LABELS = dict.fromkeys(("1", "true", "yes", "foreground", "fg", "positive"), 1)
_LABELS |= dict.fromkeys(("0", "false", "no", "background", "bg", "negative"), 0)
_NOT_PIXELS = re.compile(r"%|pct|percent.*|normali[sz]ed|relative|[cmu\u00b5\u03bc]m|microns?", re.IGNORECASE)

DESCRIPTIVE = {*_CATEGORY, *_CATEGORY_ID, *_ID, *_SCORE, "label", "labels", "pointlabel", "pointlabels"}
NUMERIC = {*_SCORE, *columns.COORDINATES}
KNOWN = {*NUMERIC, *_IMAGE, *_CATEGORY, *_CATEGORY_ID, *_ID, *BOX_LISTS, *_POINT_LISTS, "label"}


def recognises(record: dict[str, Any]) -> bool:
    names = fields(record.items()).keys()
    has_place = names & {*BOX_LISTS, *_POINT_LISTS} or any(names >= {x, y} for x, y in POINT_COLUMNS)
    return bool(names & _IMAGE and (has_place or columns.box_columns(tuple(names))))


def entries(record: Fields, origin: str, source: Source, mark: DecimalMark = lambda: ".") -> Iterator[Entry]:
    """A row with an image and empty coordinates is an image without prompts."""
    row = fields(record.items())
    if (image := first(row, *_IMAGE)) is None or isinstance(image, list | dict):
        raise FreesamError("it names no image")
    image = image if isinstance(image, str) else identifier(image, "image")
    yield Image(str(image), str(image), origin, image if first(row, *_IMAGE[:-1]) is None else None)
    found = prompt(row, origin, mark)
    if found.box or found.points:
        yield Row(str(image), found, joins=found.id is not None)
    elif not recognises(record):
        raise FreesamError(f"it has no box or point: a prompt needs {NEEDED}")
    elif (found.category, found.category_id) != (None, None):
        raise FreesamError("its coordinates are missing")


def prompt(row: Fields, origin: str, mark: DecimalMark = lambda: ".") -> Prompt:
    is_normalized = _LABELS.get(str(first(row, "normalized", "normalised", "isnormalized")).casefold())
    if _NOT_PIXELS.fullmatch(unit := "normalized" if is_normalized else str(first(row, *_UNIT))):
        raise FreesamError(f"its unit is {unit}: give pixels")
    corners, used = columns.read_box(row, mark)
    if "x" in used and "originalwidth" in row:
        raise FreesamError("original_width may mean Label Studio's percentages: for pixels, use image_width")
    has_side = "w" in row or "h" in row or ("width" in row) != ("height" in row)
    if has_side and not used and not columns.box_columns(tuple(row)):
        raise FreesamError("a box needs all of x, y, width and height")
    label, labels = first(row, "label", "labels"), first(row, "pointlabel", "pointlabels")
    places, names = _places(row, used), [row[name] for name in _CATEGORY if row.get(name) is not None]
    if len(places) > 1 and (shape := first(row, "shapetype", "shape", "type")) in ("polygon", "rectangle"):
        raise FreesamError(f"its points may be clicks, or a {shape}'s corners: give its box instead")
    # "label" is a point's 1 or 0 to some tools, and the category to others.
    is_name = isinstance(label, str) and label.casefold() not in _LABELS and re.search(r"[^\W\d]", label)
    if places and labels is None and not (is_name and all(map(_is_number, names))):
        labels = label
    elif label is not None and (is_name or not names):
        names.append(label)
    category_id, words = first(row, *_CATEGORY_ID), [name for name in names if not _is_number(name)]
    numbered = first(row, "class", "category")
    if category_id is None and _is_number(numbered) and (words or len(names) == 1):
        category_id, names = numbered, words  # class 27, named tie
    key, score = first(row, *_ID), first(row, *_SCORE)
    cells = as_list(row[used[0]]) if len(used) == 1 else [row[name] for name in used]
    ambiguous = (cell for cell in cells if isinstance(cell, str) and values.EITHER_WAY.fullmatch(cell))
    return Prompt(
        corners,
        _points(places, labels, mark),
        id=None if key is None else identifier(key, "id"),
        category_id=None if category_id is None else integer(category_id, "category_id"),
        category=text(names[0], "the category") if names else None,
        score=None if score is None else _score(score),
        origin=origin,
        size=_size(row, corners, used),
        sides=tuple(float(side) for side in re.findall(r"\d+\.?\d*", str(first(row, *_SIDES)))),
        thousands=next((cell for cell in ambiguous if cell[-4] != mark()), ""),
    )


def _is_number(name: Any) -> bool:
    return re.fullmatch(r"(0|[1-9]\d{0,8})(\.0)?", str(name)) is not None


def _score(value: Any) -> float:
    if isinstance(value, str) and value.endswith("%"):
        return round(number(value[:-1].replace(",", "."), "score") / 100, 12)
    return number(value.replace(",", ".") if isinstance(value, str) else value, "score")


def _size(row: Fields, corners: Box | None, used: tuple[str, ...]) -> tuple[int, int] | None:
    """A width and height that are not the box's are the image's, as in TensorFlow's tables."""
    height, width = first(row, *_HEIGHT), first(row, *_WIDTH)
    if width is None and "width" not in used and row.get("width") and row.get("height"):
        height, width = number(row["height"], "height"), number(row["width"], "width")
        x0, y0, x1, y1 = corners or (0, 0, 0, 0)
        if max(abs(x1 - x0 - width), abs(y1 - y0 - height)) < 2:
            return None
    elif isinstance(mask := row.get("segmentation"), dict) and isinstance(mask.get("size"), list):
        height, width = [*mask["size"], None, None][:2]
    return image_size(height, width)


def _places(row: Fields, used: tuple[str, ...]) -> list[Any]:
    if (listed := as_list(first(row, *_POINT_LISTS))) is not None:
        is_nested = isinstance(listed, list) and listed and isinstance(listed[0], list | dict)
        return listed if is_nested else [listed]
    pairs = ([row.get(x), row.get(y)] for x, y in POINT_COLUMNS if x not in used)
    return [pair for pair in pairs if pair != [None, None]][:1]


def _points(places: list[Any], labels: Any, mark: DecimalMark) -> tuple[Point, ...]:
    labels = as_list(labels) if len(places) > 1 or "[" in str(labels) else labels
    if not (places and isinstance(labels, list)):
        labels = [1 if labels is None else labels] * len(places)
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
            raise FreesamError(f"the point's label is {shown(label)}, not 1 (object) or 0 (background)")
        points.append((number(x, "x", mark), number(y, "y", mark), side))
    return tuple(points)
