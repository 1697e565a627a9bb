"""The named formats, and which of them a file has."""

import re
from collections.abc import Callable, Iterator
from functools import partial

from freesam.errors import FreesamError
from freesam.io.prompts import amg, coco, json_files, json_formats, tables, voc, yolo, yolo_dataset
from freesam.io.prompts.entries import Entry, Source
from freesam.io.prompts.yolo_tasks import YOLO_FORMATS

READERS: dict[str, Callable[[Source], Iterator[Entry]]] = {"coco": coco.read, "csv": tables.read}
READERS |= {name: partial(yolo.read, format=name) for name in YOLO_FORMATS}
READERS |= {name: partial(json_files.read, entries=one.entries) for name, one in json_formats.MODULES.items()}
READERS |= {"voc": voc.read, "amg": amg.read}  # amg's records may also be a table


def detect(source: Source) -> str:
    with source.open() as file:
        start = file.read(4096).lstrip()
    if not start:
        raise FreesamError(f"{source.path}: the prompt file is empty")
    if re.match(r"\{|\[(?![A-Za-z])", start):  # not a table's title, "[Boxes]"
        is_coco = not json_files.has_lines(source) and coco.recognises(source)
        return "coco" if is_coco else json_formats.detect(source)
    if re.match(r"<[?!]|<annotation", start):
        return "voc"
    if start.startswith(amg.HEADER):
        return "amg"
    return "yolo" if yolo_dataset.recognises(source.path) else "csv"
