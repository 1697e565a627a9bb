"""A folder of YOLO labels: a text file for each image, and a row for each object."""

import os
from collections.abc import Iterator
from pathlib import Path

import yaml  # type: ignore[import-untyped]

from freesam.errors import FreesamError, first_line
from freesam.io.prompts.entries import Category, Entry, Image, Note, Row
from freesam.io.prompts.values import box, integer, number, open_text, text
from freesam.io.walking import walk
from freesam.masks.records import Prompt

_NOT_LABELS = ("classes.txt", "labels.txt", "readme")
_MAX_NORMALIZED = 2  # normalized boxes may overhang the image, but a larger value must be in pixels


def read(folder: Path) -> Iterator[Entry]:
    """Files are read in directory order."""
    yield from _categories(folder)
    if (folder / "labels").is_dir():
        folder = folder / "labels"
    found = False
    for name, error in walk(folder, {".txt"}):
        if error is not None:
            yield Note(f"cannot read {folder / name}: {first_line(error)}")
        elif not os.path.basename(name).casefold().startswith(_NOT_LABELS):
            found = True
            yield Image(name, name[: -len(".txt")], name, mirrored=True)
            yield from _rows(folder / name, name)
    if not found:
        raise FreesamError(f"{folder}: the folder holds no YOLO labels (.txt files)")


def _rows(path: Path, name: str) -> Iterator[Entry]:
    try:
        with open_text(path) as file:
            for line, row in enumerate(file, 1):
                if (cells := row.partition("#")[0].split()) != []:
                    try:
                        yield Row(name, _prompt(cells, f"{name} line {line}"))
                    except FreesamError as error:
                        yield Note(f"{name} line {line}: {error}")
    except (OSError, UnicodeError) as error:
        yield Note(f"cannot read {path}: {first_line(error)}")


def _prompt(cells: list[str], origin: str) -> Prompt:
    if len(cells) < 5:
        raise FreesamError(
            "a row must be class, cx, cy, w and h, or a class and a polygon, with spaces between"
        )
    category = integer(cells[0], "the class")
    if category < 0:
        raise FreesamError(f"the class is {category}, and must be 0 or more")
    values = [number(cell.replace(",", "."), "a value") for cell in cells[1:]]
    score = values.pop() if len(values) % 2 else None
    if max(values) > _MAX_NORMALIZED:
        advice = "divide pixels by the image's width or height"
        raise FreesamError(f"{max(values):g} is not a normalized coordinate (0 to 1): {advice}")
    if len(values) == 4:
        corners = box(values, "cxcywh", ("cx", "cy", "w", "h"))
    else:
        xs, ys = values[::2], values[1::2]
        corners = box([min(xs), min(ys), max(xs), max(ys)], "xyxy", ("left", "top", "right", "bottom"))
    return Prompt(corners, relative=True, category_id=category, score=score, origin=origin)


def _categories(folder: Path) -> Iterator[Entry]:
    """Class names from the nearest names file. Datasets keep it two levels above labels/train."""
    folder = Path(os.path.abspath(folder))
    places = folder / "labels", folder, *folder.parents[:2]
    paths = (place / name for place in places for name in ("classes.txt", "data.yaml", "dataset.yaml"))
    if (path := next(filter(os.path.isfile, paths), None)) is None:
        return
    try:
        with open_text(path) as file:
            if path.suffix == ".txt":
                names = file.read().splitlines()
            else:  # this loader leaves 007 and "no" as text, and builds no objects
                names = yaml.load(file, yaml.BaseLoader)["names"]
        if isinstance(names, str):
            raise FreesamError("names is not a list")
        pairs = names.items() if isinstance(names, dict) else enumerate(names)
        records = [{"id": integer(key, "a class"), "name": text(name, "a name")} for key, name in pairs]
    except (OSError, ValueError, LookupError, TypeError, yaml.YAMLError) as error:
        problem = f"cannot read its names ({first_line(error)}), so class numbers are used instead"
        yield Note(f"{path.name}: {problem}", problem=False)
    else:
        yield from (Category(record) for record in records if record["name"])
