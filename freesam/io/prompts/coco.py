"""COCO annotations."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from freesam.errors import FreesamError
from freesam.io.prompts.entries import Category, Entry, Header, Image, Note, Row
from freesam.io.prompts.json_stream import JsonStream
from freesam.io.prompts.values import box, identifier, integer, number, open_text, shown, text
from freesam.masks.records import Prompt

Record = dict[str, Any]

_CROWD = re.compile(r"[1-9]\d*(\.0)?|true", re.IGNORECASE)


def read(path: Path, *, masks: bool = False) -> Iterator[Entry]:
    """masks: whether the rows have their segmentations, in place of their categories and scores."""
    with open_text(path) as file:
        yield from _entries(JsonStream(file, path.name), path.name, masks)


def _entries(stream: JsonStream, name: str, masks: bool) -> Iterator[Entry]:
    if stream.peek() == "[":
        raise FreesamError(f'{name}: not COCO annotations, which have lists of "images" and "annotations"')
    readers: dict[str, tuple[str, Callable[[Record, str], Entry]]] = {
        "images": ("image", _image),
        "annotations": ("annotation", partial(_row, masks=masks)),
        "categories": ("category", _category),
    }
    crowds, annotated = 0, False
    for key in (key.strip().casefold() for key in stream.keys()):  # noqa: SIM118
        if key in ("info", "licenses"):
            yield Header(key, stream.value())
        elif key not in readers or stream.peek() != "[":
            stream.skip()
        else:
            kind, reader = readers[key]
            annotated = annotated or kind == "annotation"
            for place, value in enumerate(stream.elements(), 1):
                record = (
                    {k.strip().casefold(): v for k, v in value.items()} if isinstance(value, dict) else {}
                )
                origin = f"{kind} {record['id']}" if "id" in record else f"{kind} number {place}"
                if _CROWD.fullmatch(str(record.get("iscrowd"))):
                    crowds += 1
                    continue
                try:
                    yield reader(record, origin)
                except FreesamError as error:
                    yield Note(f"{name} {origin}: {error}")
    stream.finish()
    if not annotated:
        raise FreesamError(f'{name}: it has COCO\'s "images" but no list of "annotations"')
    if crowds:
        yield Note(f"{name}: skipped {crowds} crowd region{'s' * (crowds > 1)} (iscrowd)", problem=False)


def _need(record: Record, key: str) -> Any:
    if record.get(key) in (None, "", []):
        raise FreesamError(f"{key} is missing")
    return record[key]


def _image(record: Record, origin: str) -> Image:
    key = identifier(_need(record, "id"), "id")
    file_name = record.get("file_name") or record.get("coco_url") or _need(record, "file_name")
    if not isinstance(file_name, str):
        raise FreesamError(f"file_name is {shown(file_name)}, and must be text")
    size = None
    if record.get("height") and record.get("width"):
        size = integer(record["height"], "height"), integer(record["width"], "width")
    return Image(str(key), file_name, origin, _kept(record["id"]), size, declared=True)


def _row(record: Record, origin: str, masks: bool) -> Row:
    category, score = (None, None) if masks else (record.get("category_id"), record.get("score"))
    prompt = Prompt(
        box(_need(record, "bbox"), "xywh", ("x", "y", "width", "height")),
        id=None if record.get("id") is None else _kept(record["id"]),
        category_id=None if category is None else integer(category, "category_id"),
        score=None if score is None else number(score, "score"),
        origin=origin,
    )
    key = str(identifier(_need(record, "image_id"), "image_id"))
    return Row(key, prompt, segmentation=record.get("segmentation") if masks else None)


def _category(record: Record, origin: str) -> Category:
    key, name = integer(_need(record, "id"), "id"), record.get("name")
    return Category(record | {"id": key, "name": text(key if name in (None, "") else name, "name")})


def _kept(value: Any) -> int | str:
    return value if type(value) in (int, str) else identifier(value, "id")
