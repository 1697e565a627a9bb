"""YOLO labels: a text file for each image, and a row for each object."""

from collections.abc import Iterator

from freesam.errors import FreesamError
from freesam.io.prompts.entries import Entry, Image, Note, Row, Source, or_note
from freesam.io.prompts.values import bounds, box, integer, number
from freesam.io.prompts.yolo_dataset import Dataset, label_rows
from freesam.io.prompts.yolo_tasks import Task, find_task
from freesam.masks.records import Prompt

_MAX_NORMALIZED = 2  # normalized boxes may overhang the image, but a larger value must be in pixels


def read(source: Source, format: str) -> Iterator[Entry]:
    """source: a folder, a dataset's YAML file, or one label file. Files are read in directory order."""
    dataset = Dataset(source)
    yield from dataset.categories
    task = find_task(dataset, format)
    for file in dataset.files():
        yield Image(file.name, file.name.rpartition(".")[0], file.name, mirrored=True)
        try:
            for origin, cells in label_rows(file):
                yield from or_note(_row(file.name, cells, origin, task), origin, file=file.name)
        except FreesamError as error:
            yield Note(str(error), file=file.name)


def _row(key: str, cells: list[str], origin: str, task: Task) -> Iterator[Row]:
    if len(cells) < 5:
        raise FreesamError("a row must be a class, then cx, cy, w and h or a polygon, with spaces between")
    if (category := integer(cells[0], "the class")) < 0:
        raise FreesamError(f"the class is {category}, and must be 0 or more")
    values, score, track = task.split([number(cell.replace(",", "."), "a value") for cell in cells[1:]])
    if max(values) > _MAX_NORMALIZED:
        advice = "divide pixels by the image's width or height"
        raise FreesamError(f"{max(values):g} is not a normalized coordinate (0 to 1): {advice}")
    is_box = len(values) == 4
    if is_box and score is not None and not 0 <= score <= 1:
        raise FreesamError(f"{score:g} may be the box's angle, or a confidence that is not from 0 to 1")
    corners = box(values, "cxcywh", ("cx", "cy", "w", "h")) if is_box else bounds(values[::2], values[1::2])
    yield Row(key, Prompt(corners, relative=True, id=track, category_id=category, score=score, origin=origin))
