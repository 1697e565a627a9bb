"""One image's masks as a folder, laid out as by segment-anything's `scripts/amg.py`."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import TypedDict

import numpy as np
from PIL import Image

from freesam.errors import FreesamError
from freesam.io.files import atomic_write

METADATA = "metadata.csv"
OVERLAY = "overlay.jpg"
_HEADER = (
    "id,area,bbox_x0,bbox_y0,bbox_w,bbox_h,point_input_x,point_input_y,predicted_iou,stability_score,"
    "crop_box_x0,crop_box_y0,crop_box_w,crop_box_h"
)
_OUTPUT_NAME = re.compile(rf"[0-9]+\.png|{re.escape(OVERLAY)}|{re.escape(METADATA)}")


class MaskRecord(TypedDict):
    """A mask as segment-anything's automatic mask generator describes it. Coordinates are image pixels."""

    segmentation: np.ndarray  # H x W bool
    area: int
    bbox: list[int]  # XYWH
    point_coords: list[list[float]]  # XY; empty if a box prompted the mask
    predicted_iou: float
    stability_score: float
    crop_box: list[int]  # XYWH


def require_replaceable(folder: Path, image: Path) -> None:
    """Refuse a folder in which `write_masks` would destroy anything but an earlier run's results."""
    outputs = _outputs(folder)
    metadata = folder / METADATA
    if outputs and not (metadata.is_file() and metadata.read_bytes().startswith(_HEADER.encode())):
        raise FreesamError(f"{outputs[0]} is not from an earlier run; choose another output folder")
    if image.resolve() in (path.resolve() for path in outputs):
        raise FreesamError(f"{image} would be overwritten by its own masks; choose another output folder")


def write_masks(folder: Path, records: Sequence[MaskRecord], overlay: Image.Image) -> None:
    """Replace the results in `folder` by `<i>.png`, the overlay and the metadata. Other files stay."""
    folder.mkdir(parents=True, exist_ok=True)
    # Emptied first and filled last, so that wherever a run stops, the metadata lists no stale or absent mask.
    _write_metadata(folder, [])
    for path in _outputs(folder):
        if path.name != METADATA:
            path.unlink()
    for index, record in enumerate(records):
        with atomic_write(folder / f"{index}.png") as file:
            Image.fromarray(record["segmentation"].astype(np.uint8) * 255).save(file, "PNG")
    with atomic_write(folder / OVERLAY) as file:
        overlay.save(file, "JPEG", quality=90)
    _write_metadata(folder, records)


def _outputs(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("*") if _OUTPUT_NAME.fullmatch(path.name))


def _write_metadata(folder: Path, records: Sequence[MaskRecord]) -> None:
    lines = [_HEADER]
    for index, record in enumerate(records):
        point = record["point_coords"][0] if record["point_coords"] else ("", "")
        scores = record["predicted_iou"], record["stability_score"]
        fields = index, record["area"], *record["bbox"], *point, *scores, *record["crop_box"]
        lines.append(",".join(map(str, fields)))
    with atomic_write(folder / METADATA) as file:
        file.write("".join(f"{line}\n" for line in lines).encode())
