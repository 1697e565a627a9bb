"""Grounded-SAM-2's results: a JSON file for each image, or for each frame from its tracking demos."""

import re
from collections.abc import Iterator
from typing import Any

from freesam.errors import FreesamError
from freesam.io.prompts.entries import Entry, Image, Source
from freesam.io.prompts.shapes import annotated, box_prompt
from freesam.io.prompts.values import image_size, need
from freesam.masks.records import Prompt


def recognises(record: dict[str, Any]) -> bool:
    return record.keys() >= {"image_path", "annotations"} or record.keys() >= {"mask_name", "labels"}


def entries(record: dict[str, Any], origin: str, source: Source) -> Iterator[Entry]:
    if "mask_name" in record:
        yield from _frame(record, origin)
        return
    name, annotations = need(record, "image_path", str), need(record, "annotations", list)
    if annotations and not record.get("box_format"):
        raise FreesamError(
            'its boxes may be corners, or a corner and a size: add "box_format": "xyxy" or "xywh"'
        )

    def prompt(annotation: Any) -> Prompt:
        need(annotation, "bbox")
        score = annotation.get("score")
        score = score[0] if isinstance(score, list) and len(score) == 1 else score  # SAM gives one per mask
        return box_prompt(annotation, box_format=record["box_format"], score=score)

    size = image_size(record.get("img_height"), record.get("img_width"))
    yield from annotated(Image(name, name, origin, size=size), annotations, prompt)


def _frame(record: dict[str, Any], origin: str) -> Iterator[Entry]:
    name = re.sub(r"^mask_|\.npy$", "", need(record, "mask_name", str))
    labels = need(record, "labels", dict).values()
    # An object that is out of sight has a box of zeros.
    objects = [one for one in labels if not isinstance(one, dict) or one.get("x2") != 0]
    size = image_size(record.get("mask_height"), record.get("mask_width"))
    yield from annotated(Image(name, name, origin, size=size), objects, box_prompt)
