"""COCO's annotation file, merged from one part per image.

A part is lines of JSON: the image's size with each annotation's given id and category, and then the
annotations without them. So merging, which settles the ids, need not parse a mask.
"""

import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, TypeGuard

from freesam.io.scratch import Scratch
from freesam.masks.polygons import to_polygons
from freesam.masks.records import Mask, Prompt
from freesam.masks.rle import to_strings

ANNOTATIONS = "annotations.json"
_dumps = json.JSONEncoder(separators=(",", ":")).encode
_NO_PROMPT = Prompt()

Parts = Callable[[], Iterable[tuple[dict[str, Any], str]]]  # an image's entry without its size, and its part


def coco_part(masks: Sequence[Mask], size: tuple[int, int], *, polygons: bool, tolerance: float = 0) -> str:
    """size: H, W. No mask is empty."""
    shapes: list[Any]
    if polygons:
        traced = (to_polygons(mask.runs, size[0], tolerance) for mask in masks)
        shapes = [[piece.ravel().tolist() for piece in pieces] for pieces in traced]
    else:
        shapes = [{"size": size, "counts": counts} for counts in to_strings([mask.runs for mask in masks])]
    given, lines = [], []
    for mask, shape in zip(masks, shapes, strict=True):
        prompt, (x, y, width, height) = mask.prompt or _NO_PROMPT, mask.bbox
        given.append((prompt.id, prompt.category_id))
        annotation = {
            "bbox": [x, y, width + 1, height + 1],
            "area": mask.area,
            "iscrowd": 0,
            "score": mask.predicted_iou if prompt.score is None else prompt.score,
            "predicted_iou": mask.predicted_iou,
            "segmentation": shape,
        }
        lines.append(_dumps(annotation))
    return "\n".join([_dumps([*size, given]), *lines])


def is_part(text: str) -> bool:
    try:
        (_, _, given), *annotations = map(json.loads, text.split("\n"))
        pairs = zip(given, annotations, strict=True)
        return all(len(ids) == 2 and "segmentation" in annotation for ids, annotation in pairs)
    except (ValueError, TypeError):
        return False


def has_merged_layout(path: Path) -> bool:
    """Whether the file starts and ends as `merged` writes it. Other programs lay JSON out otherwise."""
    with path.open("rb") as file:
        starts = file.readline().startswith(b'{"info":') and file.readline() == b'"images":[\n'
        file.seek(max(path.stat().st_size - 4, 0))
        return starts and file.read() == b"\n]}\n"


def merged(header: Mapping[str, Any], parts: Parts) -> Iterator[str]:
    """The file's text, a piece at a time. Goes through the parts twice."""
    categories = header.get("categories") or [{"id": 1, "name": "object"}]
    # Some versions of pycocotools need `info`.
    front = {"info": header.get("info", {}), "licenses": header.get("licenses", []), "categories": categories}
    yield _dumps(front)[:-1] + ',\n"images":['
    largest, separator = 0, "\n"
    for image, part in parts():
        height, width, given = json.loads(part.partition("\n")[0])
        largest = max([largest, *(wanted for wanted, _ in given if _is_id(wanted))])
        yield separator + _dumps(image | {"width": width, "height": height})
        separator = ",\n"
    yield '\n],\n"annotations":['
    yield from _annotations(parts, itertools.count(largest + 1), categories[0]["id"])
    yield "\n]}\n"


def _annotations(parts: Parts, new_ids: Iterator[int], default_category: int) -> Iterator[str]:
    separator = "\n"
    with closing(Scratch("CREATE TABLE ids (id INTEGER PRIMARY KEY)")) as used:
        for image, part in parts():
            first, *lines = part.split("\n")
            for (wanted, category), line in zip(json.loads(first)[2], lines, strict=True):
                kept = _is_id(wanted) and used.run("INSERT OR IGNORE INTO ids VALUES (?)", wanted)
                ids = {
                    "id": wanted if kept else next(new_ids),
                    "image_id": image["id"],
                    "category_id": default_category if category is None else category,
                }
                if not kept and wanted is not None:
                    ids["prompt_id"] = wanted
                yield f"{separator}{_dumps(ids)[:-1]},{line[1:]}"
                separator = ",\n"


def _is_id(value: object) -> TypeGuard[int]:
    return type(value) is int and abs(value) < 2**63
