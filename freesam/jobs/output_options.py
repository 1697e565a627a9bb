"""Validating the options that say what a job writes: its format, its cleaning and its class names."""

import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any

from freesam.errors import FreesamError
from freesam.io.prompts import coco
from freesam.io.prompts.entries import Header, Source
from freesam.io.prompts.yolo_dataset import numbered_names, read_names
from freesam.jobs.options import flag, output_format, refuse, whole
from freesam.jobs.work import Cleaning, Job, Settings

_DATASET_CLEANING = Cleaning(min_mask_region_area=100, simplify=0.75)
_VAL_FRACTION = 0.2
_NAME_FILES = (".txt", ".names", ".labels", ".yaml", ".yml", ".json")


def settings(
    format: str,
    polygons: bool,
    overlay: bool | None,
    convert_to_rle: bool,
    val_fraction: Any,
    cleaning: Mapping[str, Any],
) -> Settings:
    """cleaning: fields of `Cleaning`, with None for the format's default."""
    name, is_dataset = output_format(format, polygons, overlay, convert_to_rle), format == "yolo-dataset"
    given = {key: _checked(key, value) for key, value in cleaning.items() if value is not None}
    has_polygons = polygons or name in ("yolo", "yolo-dataset", "geojson")
    fraction = _VAL_FRACTION if val_fraction is None else _checked("val_fraction", val_fraction)
    refuse(
        (
            given.get("simplify") and not has_polygons,
            "--simplify needs polygons: yolo, yolo-dataset, geojson or --polygons",
        ),
        (val_fraction is not None and not is_dataset, "--val-fraction needs --format yolo-dataset"),
        (fraction >= 1, f"--val-fraction must be below 1, not {val_fraction!r}"),
    )
    return Settings(
        name,
        polygons=bool(polygons),
        overlay=name == "png" and (overlay is None or bool(overlay)),
        cleaning=replace(_DATASET_CLEANING if is_dataset else Cleaning(), **given),
        val_fraction=fraction if is_dataset else None,
    )


def _checked(name: str, value: Any) -> Any:
    if name == "keep_largest":
        return bool(value)
    if name == "min_mask_region_area":
        return whole(name, value, least=0)
    if not (isinstance(value, Real) and 0 <= float(value) < math.inf):
        raise FreesamError(f"{flag(name)} takes a number from 0, not {value!r}")
    return float(value)


def with_class_names(job: Job, given: Any) -> Job:
    if given is None:
        return job
    is_text = isinstance(given, str)
    is_file = isinstance(given, os.PathLike) or (
        is_text and (given.endswith(_NAME_FILES) or os.path.isfile(given))
    )
    refuse(
        (not (is_file or isinstance(given, Iterable)), f"--class-names takes a file or names, not {given!r}")
    )
    names = _read(Path(given)) if is_file else numbered_names(given.split(",") if is_text else given)
    has_own = isinstance(job.prompts, Path | dict)
    is_listed = job.settings.format in ("coco", "yolo-dataset")
    refuse(
        (not names, "--class-names names no class"),
        (not has_own and not is_listed, "--class-names needs --prompts, or --format coco or yolo-dataset"),
        (not has_own and len(names) > 1, "without --prompts there is one class: give --class-names one name"),
    )
    return replace(job, class_names=names, names_file=Path(given) if is_file else None)


def _read(path: Path) -> dict[int, str]:
    source = Source(path, path.name)
    if path.suffix.lower() != ".json":
        return read_names(source)[1]
    found = (
        entry.value for entry in coco.read(source) if isinstance(entry, Header) and entry.key == "category"
    )
    return {category["id"]: category["name"] for category in found}
