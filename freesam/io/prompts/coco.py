"""COCO annotations."""

import re
from collections.abc import Iterator
from typing import Any

from freesam.errors import FreesamError
from freesam.io.prompts.columns import column, fields, first, read_box, stated_layout
from freesam.io.prompts.entries import Entry, Header, Image, Note, Row, Source, or_note
from freesam.io.prompts.json_stream import JsonStream
from freesam.io.prompts.values import identifier, image_size, integer, need, number, text
from freesam.masks.records import Prompt

_KINDS = {"images": "image", "annotations": "annotation", "categories": "category"}
_CROWD = re.compile(r"[1-9]\d*(\.0)?|true", re.IGNORECASE)


def recognises(source: Source) -> bool:
    with source.open() as file:
        items = JsonStream(file, source.name).items()
        return any(column(key) == "images" and isinstance(value, Iterator) for key, value in items)


def read(source: Source, *, masks: bool = False) -> Iterator[Entry]:
    """masks: whether the rows have their segmentations, in place of their categories and scores."""
    name, crowds, kinds = source.name, 0, set()
    with source.open() as file:
        stream = JsonStream(file, name)
        for key, value in ((column(key), value) for key, value in stream.items()):
            info = fields(value.items()) if key == "info" and isinstance(value, dict) else {}
            stated = {field: one for field, one in info.items() if "box" in field} | {key: value}
            if (layout := stated_layout(stated)) not in (None, "xywh"):
                raise FreesamError(f"{name}: it says that its boxes are {layout}, but COCO's are xywh")
            if key in ("info", "licenses"):
                yield Header(key, list(value) if isinstance(value, Iterator) else value)
            elif key in _KINDS and isinstance(value, Iterator):
                kinds.add(kind := _KINDS[key])
                for place, element in enumerate(value, 1):
                    items = element.items() if isinstance(element, dict) else ()
                    record = {field.strip().casefold(): one for field, one in items}
                    origin = f"{kind} {record['id']}" if "id" in record else f"{kind} number {place}"
                    if _CROWD.fullmatch(str(record.get("iscrowd"))):
                        crowds += 1
                    else:
                        entries = _entries(kind, record, origin, masks)
                        yield from or_note(entries, f"{name} {origin}", kind=kind, key=str(record.get("id")))
        if stream.peek() and (kinds or stream.peek() != "["):
            raise stream.error("extra data after the end" if kinds else "expected an object")
    if "annotation" not in kinds:
        raise FreesamError(f'{name}: not COCO annotations: it has no list of "annotations"')
    if crowds:
        yield Note(f"{name}: skipped {crowds} crowd region{'s' * (crowds > 1)} (iscrowd)", problem=False)


def _entries(kind: str, record: dict[str, Any], origin: str, masks: bool) -> Iterator[Entry]:
    if kind == "category":
        category_id, name = integer(need(record, "id"), "id"), first(fields(record.items()), "name", "id")
        yield Header("category", record | {"id": category_id, "name": text(name, "name")})
    elif kind == "image":
        key = str(identifier(need(record, "id"), "id"))
        file_name = need({"file_name": record.get("file_name") or record.get("coco_url")}, "file_name", str)
        size = image_size(record.get("height"), record.get("width"))
        yield Image(key, file_name, origin, _kept(record["id"]), size, declared=True)
    else:
        category, score = (None, None) if masks else (record.get("category_id"), record.get("score"))
        attributes = record["attributes"] if isinstance(record.get("attributes"), dict) else {}
        corners, _ = read_box({"rotation": attributes.get("rotation")} | fields(record.items()))  # CVAT's
        if corners is None:
            raise FreesamError("bbox is missing")
        prompt = Prompt(
            corners,
            id=None if record.get("id") is None else _kept(record["id"]),
            category_id=None if category is None else integer(category, "category_id"),
            score=None if score is None else number(score, "score"),
            origin=origin,
        )
        key = str(identifier(need(record, "image_id"), "image_id"))
        yield Row(key, prompt, segmentation=record.get("segmentation") if masks else None)


def _kept(value: Any) -> int | str:
    return value if type(value) in (int, str) else identifier(value, "id")
