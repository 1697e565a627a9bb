"""One image's masks as segment-anything's `scripts/amg.py` writes them: PNG files with a table, or JSON."""

import csv
import io
import json
from collections.abc import Sequence

import numpy as np

from freesam.io.outputs.png import blank_rows, png_of
from freesam.masks.records import Mask, Prompt
from freesam.masks.rle import to_patch, to_strings

METADATA = "metadata.csv"
OVERLAY = "overlay.jpg"
_HEADER = (
    "id,area,bbox_x0,bbox_y0,bbox_w,bbox_h,point_input_x,point_input_y,predicted_iou,stability_score,"
    "crop_box_x0,crop_box_y0,crop_box_w,crop_box_h"
)
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def mask_png(mask: Mask, size: tuple[int, int]) -> bytes:
    """An 8-bit PNG of H x W pixels, 255 on the mask."""
    (box, patch), (rows, pixels) = to_patch(mask.runs, size[0]), blank_rows(size)
    np.multiply(patch, np.uint8(255), out=pixels[box])
    return png_of(rows)


def metadata_csv(masks: Sequence[Mask], *, prompts: bool, labels: bool = False) -> bytes:
    """amg.py's columns, then those of the masks' `prompts` and their `labels` in a label image, if asked."""
    text = io.StringIO()
    print(
        _HEADER, *(prompt_facts(None) if prompts else ()), *(["label"] if labels else ()), sep=",", file=text
    )
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    for index, mask in enumerate(masks):
        point = mask.point_coords[0] if mask.point_coords else (None, None)
        row = [index, mask.area, *mask.bbox, *point, mask.predicted_iou, mask.stability_score, *mask.crop_box]
        extra = [*(prompt_facts(mask.prompt).values() if prompts else ()), *([index + 1] if labels else ())]
        writer.writerow(map(_cell, [*row, *extra]))
    return text.getvalue().encode(errors="backslashreplace")


def records_json(masks: Sequence[Mask], size: tuple[int, int], *, prompts: bool) -> bytes:
    """The mask generator's records in its mode `coco_rle`."""
    records = [
        mask.record({"size": size, "counts": counts}) | (prompt_facts(mask.prompt) if prompts else {})
        for mask, counts in zip(masks, to_strings([mask.runs for mask in masks]), strict=True)
    ]
    return json.dumps(records).encode()


def prompt_facts(prompt: Prompt | None) -> dict[str, object]:
    prompt = prompt or Prompt()
    return {
        "prompt_id": prompt.id,
        "category_id": prompt.category_id,
        "category": prompt.category,
        "score": prompt.score,
    }


class _Empty(int):
    """A cell that csv takes for a number, and so does not quote."""

    def __str__(self) -> str:
        return ""


def _cell(value: object) -> object:
    """Escape text that a spreadsheet would run as a formula."""
    if isinstance(value, str) and value.startswith(_FORMULA_STARTS):
        return f"'{value}"
    return _Empty() if value is None else value
