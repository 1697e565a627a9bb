"""The mask records of segment-anything's amg.py, which freesam also writes, as JSON or as a table.
They do not name their image, so the file or its folder does."""

import posixpath
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from freesam.io.prompts import json_files, rows, tables
from freesam.io.prompts.columns import fields
from freesam.io.prompts.entries import Entry, Image, Row, Source, or_note
from freesam.io.prompts.shapes import stem
from freesam.io.prompts.values import box, image_size, need, number

HEADER = "id,area,bbox_x0,bbox_y0,bbox_w,bbox_h,point_input_x"
_SIDES = ("bbox_x0", "bbox_y0", "bbox_w", "bbox_h")
_COPIED = ("prompt_id", "category_id", "category", "score")


def recognises(record: dict[str, Any]) -> bool:
    return record.keys() >= {"bbox", "crop_box", "predicted_iou"}


def read(source: Source) -> Iterator[Entry]:
    name = stem(source)
    if source.path.name == "metadata.csv":
        name = posixpath.dirname(source.name) or source.path.absolute().parent.name
    yield Image(source.name, name, source.name)
    if source.path.suffix.lower() != ".csv":
        yield from json_files.read(source, entries)
        return
    records = tables.records(source, 0, ",")
    _, names = next(records, ("", []))
    for origin, cells in records:
        record: dict[str, Any] = dict(zip(names, cells, strict=False))
        record["bbox"] = [record.get(side) for side in _SIDES]
        if record.get("category", "").startswith(("'=", "'+", "'-", "'@")):  # guarded from spreadsheets
            record["category"] = record["category"][1:]
        yield from or_note(entries(record, origin, source), origin)


def entries(record: dict[str, Any], origin: str, source: Source) -> Iterator[Entry]:
    if number(need(record, "area"), "area") == 0:
        return
    values = [number(value, "bbox") for value in need(record, "bbox", list)]
    # The width and height are one less than the pixels that the mask spans.
    corners = box([*values[:2], *(side + 1 for side in values[2:])], "xywh", _SIDES)
    prompt = rows.prompt(fields((key, record.get(key)) for key in _COPIED), origin)
    match record.get("segmentation"):
        case {"size": [height, width]}:
            prompt = replace(prompt, size=image_size(height, width))
    yield Row(source.name, replace(prompt, box=corners))
