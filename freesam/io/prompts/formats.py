"""The named formats, and which of them a file has."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice, product

from freesam.errors import FreesamError
from freesam.io.prompts import (
    amg,
    coco,
    createml,
    geojson,
    grounded_sam,
    json_files,
    label_studio,
    labelme,
    roboflow,
    rows,
    tables,
    voc,
    yolo,
    yolo_dataset,
)
from freesam.io.prompts.entries import Entry, Source
from freesam.io.prompts.yolo_tasks import YOLO_FORMATS

# Each of these modules `recognises` a JSON object and gives its `entries`. The order decides: Roboflow's and
# Label Studio's objects can pass for our own rows, which may have any other format's fields beside their own.
_JSON = {"roboflow": roboflow, "label-studio": label_studio, "jsonl": rows, "coco-results": rows}
_JSON |= {"labelme": labelme, "createml": createml, "grounded-sam": grounded_sam, "amg": amg}
_SAMPLE = 100  # the first objects may be damaged, or have no prompts

READERS: dict[str, Callable[[Source], Iterator[Entry]]] = {"coco": coco.read, "csv": tables.read}
READERS |= {name: partial(yolo.read, format=name) for name in YOLO_FORMATS}
READERS |= {name: partial(json_files.read, entries=module.entries) for name, module in _JSON.items()}
READERS |= {"geojson": geojson.read, "voc": voc.read, "amg": amg.read}  # amg's records may also be a table


def detect(source: Source) -> str:
    with source.open() as file:
        start = file.read(4096).lstrip()
    if not start:
        raise FreesamError(f"{source.path}: the prompt file is empty")
    if re.match(r"\{|\[(?![A-Za-z])", start):  # not a table's title, "[Boxes]"
        wholes = {} if json_files.has_lines(source) else {"coco": coco, "geojson": geojson}
        return next((name for name, one in wholes.items() if one.recognises(source)), "") or _of_objects(
            source
        )
    if re.match(r"<[?!]|<annotation", start):
        return "voc"
    if start.startswith(amg.HEADER):
        return "amg"
    return "yolo" if yolo_dataset.recognises(source.path) else "csv"


def _of_objects(source: Source) -> str:
    records = [record for _, record in islice(json_files.records(source), _SAMPLE)]
    for record, (name, module) in product(records, _JSON.items()):
        if isinstance(record, dict) and module.recognises(record):
            return name
    if records:
        cause = f"it is JSON in no known format; freesam's own objects have {rows.NEEDED}"
        raise FreesamError(f"{source.path}: not a prompt file: {cause}")
    return "jsonl"
