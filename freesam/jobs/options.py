"""Validating and normalizing a job's options, so that a job started on the command line can be resumed from
Python. Messages name each option as the command line spells it."""

import contextlib
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from importlib.util import find_spec
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from freesam.checkpoints.sources import identify
from freesam.errors import FreesamError, SettingError, first_line
from freesam.io.georeference import require_extra
from freesam.io.prompts import FORMATS as PROMPT_FORMATS
from freesam.io.prompts.values import normalized_part
from freesam.jobs.work import Inputs, Job
from freesam.masks.records import Box, Point, Prompt
from freesam.models.family import Model, family_of, hub_ids
from freesam.segmentation.settings import AutomaticSettings

FORMATS = ("png", "coco", "yolo", "yolo-dataset", "labels", "geojson")
# This order is part of a version 1 job's stamps.
GENERATOR = {
    "points_per_side": int,
    "points_per_batch": int,
    "pred_iou_thresh": float,
    "stability_score_thresh": float,
    "stability_score_offset": float,
    "box_nms_thresh": float,
    "crop_n_layers": int,
    "crop_nms_thresh": float,
    "crop_overlap_ratio": float,
    "crop_n_points_downscale_factor": int,
    "min_mask_region_area": int,
}
_MODEL_TYPES = {"default": "vit_h", "vit_h": "vit_h", "vit_l": "vit_l", "vit_b": "vit_b"}


@contextlib.contextmanager
def checking() -> Iterator[None]:
    """Report errors raised inside as invalid settings, not as failures of the job."""
    try:
        yield
    except FreesamError as error:
        raise SettingError(str(error)) from error
    except OSError as error:
        raise SettingError(f"{error.filename}: {first_line(error)}") from error


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def refuse(*mistakes: tuple[object, str]) -> None:
    for is_made, message in mistakes:
        if is_made:
            raise FreesamError(message)


def whole(name: str, value: Any, least: int = 1) -> int | None:
    if value is not None and not (isinstance(value, Integral) and int(value) >= least):
        raise FreesamError(f"{flag(name)} takes a whole number from {least}, not {value!r}")
    return None if value is None else int(value)


def path(name: str, value: object) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise FreesamError(f"{name} must be a path, not {type(value).__name__}")
    return Path(value)


def paths(name: str, given: object) -> list[Path]:
    several = isinstance(given, Iterable) and not isinstance(given, str)
    return [path(name, one) for one in (given if several else [given])]  # type: ignore[attr-defined]


def images(given: object) -> Inputs:
    inputs: Inputs
    if isinstance(given, Mapping):
        for name in (inputs := given):
            if not isinstance(name, str) or {"", ".", ".."} & set(name.split("/")):
                raise FreesamError(
                    f"an image's name must be a relative path such as a or cats/a, not {name!r}"
                )
    elif hasattr(given, "__array_interface__"):
        raise FreesamError('an image in memory needs a name for its results: pass {"name": image}')
    else:
        inputs = paths("each image", given)
    if not inputs:
        raise FreesamError("name an image or a folder of images")
    return inputs


def output_folder(given: object) -> Path:
    output = path("output", given)
    nearest = next(place for place in (output, *output.absolute().parents) if os.path.exists(place))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise FreesamError(f"cannot write to {output}: {nearest} is not a writable folder")
    return output


def output_format(name: str, polygons: bool, overlay: bool | None, convert_to_rle: bool) -> str:
    refuse(
        (name not in FORMATS, f"unknown format {name!r}: use {', '.join(FORMATS)}"),
        (polygons and name != "coco", "--polygons needs --format coco"),
        (convert_to_rle and name != "png", "give either --convert-to-rle or --format"),
        (overlay and (name != "png" or convert_to_rle), "--overlay needs --format png"),
    )
    if name == "geojson":
        require_extra()
    return "rle" if convert_to_rle else name


def prompts_format(name: str | None, file: Path | None) -> str | None:
    known = ", ".join(PROMPT_FORMATS)
    refuse(
        (name not in (None, *PROMPT_FORMATS), f"unknown --prompts-format {name!r}: use {known}"),
        (name and file is None, "--prompts-format needs --prompts"),
    )
    return name


def model_size(model_type: str | None) -> str | None:
    refuse((model_type not in (None, *_MODEL_TYPES), f"--model-type takes {', '.join(_MODEL_TYPES)}"))
    return _MODEL_TYPES.get(model_type or "")


def model(given: Any, precision: str, device: object) -> tuple[str, Model]:
    """The model's name for the job, and the model itself if it is already loaded."""
    if isinstance(given, str | os.PathLike):
        found = identify(given, hub_ids())
        return given if isinstance(given, str) else str(found), None
    family_of(given)
    refuse(
        (precision != "int8" or device, "a loaded model keeps its precision and device: pass them to load")
    )
    return "the loaded model", given


def tile_overlap(tile: int | None, overlap: Any) -> int | None:
    if (overlap := whole("tile_overlap", overlap, least=0)) is None:
        return None if tile is None else int(tile) // 4
    refuse((overlap * 2 > (tile or -1), "--tile-overlap needs a --tile twice as large"))
    return overlap


def bands(given: Any) -> tuple[int, ...] | None:
    if given is None:
        return None
    numbers = _numbers(given)
    if len(numbers) not in (1, 3) or not all(number.is_integer() and number > 0 for number in numbers):
        raise FreesamError(
            f"--bands takes one or three band numbers, from 1, as in 4,3,2, not {_shown(given)}"
        )
    return tuple(map(int, numbers))


def page(given: Any) -> int | str | None:
    """The 0-based page. The option counts from 1."""
    if given is None or given == "all":
        return given
    if not isinstance(given, Integral) or int(given) < 1:
        raise FreesamError(f"--page takes a number from 1, or all, not {given!r}")
    return int(given) - 1


def generator_settings(given: Mapping[str, Any]) -> dict[str, Any]:
    for name, value in given.items():
        if name not in GENERATOR:
            raise FreesamError(f"unknown option {name!r}")
        kind, wanted = (Integral, "a whole number") if GENERATOR[name] is int else (Real, "a number")
        refuse((not isinstance(value, kind | None), f"{flag(name)} takes {wanted}, not {value!r}"))
    settings = {name: kind(given[name]) for name, kind in GENERATOR.items() if given.get(name) is not None}
    if settings:  # before an image is listed or a model is loaded
        AutomaticSettings.with_grid(**settings)
    return settings


def common_prompts(
    boxes: Any, points: Any, otherwise: str = "pass None to find every object"
) -> tuple[Prompt, ...]:
    """The prompts that every image gets: one for each box, then one for the points together."""
    clicks, prompts = tuple(map(_point, _rows(points))), tuple(Prompt(_box(row)) for row in _rows(boxes))
    if clicks and not any(label for _, _, label in clicks):
        raise FreesamError("at least one --point must have label 1: points are separate from any --box")
    if not clicks and not prompts and (boxes is not None or points is not None):
        raise FreesamError(f"the list of boxes or points is empty: {otherwise}")
    prompts = (*prompts, Prompt(points=clicks)) if clicks else prompts
    for problem in filter(None, map(normalized_part, prompts)):
        raise FreesamError(problem)
    return prompts


def phrases(given: Any, source: object, others: Mapping[str, Any]) -> tuple[str, ...]:
    """Those of --text. others: the options that do not go with it, by name."""
    if given is None:
        return ()
    texts = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    are_phrases = texts and all(isinstance(text, str) and text.strip() for text in texts)
    refuse(
        (not are_phrases, f"--text takes a phrase, or several, not {given!r}"),
        (
            not isinstance(source, str | os.PathLike),
            "--text needs --model: SAM 3's folder or Hugging Face id",
        ),
        *((value is not None, f"--text does not go with {flag(name)}") for name, value in others.items()),
        (not find_spec("transformers"), "--text needs transformers: pip install 'freesam[sam3]'"),
    )
    return tuple(dict.fromkeys(" ".join(text.split()) for text in texts))


def require_one_source(file: object, common: tuple[Prompt, ...], generator: Mapping[str, Any]) -> None:
    refuse((common and file, "give either --prompts, or --point and --box"))
    for name in generator if common or file else ():
        raise FreesamError(f"{flag(name)} is only for automatic masks, with no prompt")


def require_consistent(job: Job) -> None:
    for_files = job.settings.bands or job.page is not None or job.options.max_pixels
    if isinstance(job.inputs, Mapping) and (for_files or job.settings.stretch != "auto"):
        raise FreesamError("--stretch, --bands, --page and --max-pixels are for image files")
    if isinstance(job.inputs, Mapping) and job.settings.format == "geojson":
        raise FreesamError("--format geojson needs GeoTIFF files: an array has no place on the Earth")
    if job.model is not None and job.options.uses_ray:
        raise FreesamError("Ray's workers load the model: give its name or path")


def _rows(given: Any) -> list[Any]:
    """Several boxes or points, or one alone."""
    if given is None:
        return []
    rows = given.tolist() if hasattr(given, "tolist") else given
    if isinstance(rows, str) or not isinstance(rows, Iterable):
        return [rows]
    rows = list(rows)
    return [rows] if rows and isinstance(rows[0], Real) else rows


def _numbers(row: Any) -> list[float]:
    """The row as floats. Empty unless every value is a finite number."""
    try:
        numbers = [] if isinstance(row, str) else [float(part) for part in row]
    except (TypeError, ValueError):
        return []
    return numbers if all(map(math.isfinite, numbers)) else []


def _shown(row: Any) -> str:
    return repr(",".join(map(str, row)) if isinstance(row, list | tuple) else row)


def _point(row: Any) -> Point:
    match _numbers(row):
        case [x, y]:
            return x, y, 1
        case [x, y, 0 | 1 as label]:
            return x, y, int(label)
    wanted = "X,Y or X,Y,LABEL with label 1 (object) or 0 (background)"
    raise FreesamError(f"--point takes {wanted}, not {_shown(row)}")


def _box(row: Any) -> Box:
    match _numbers(row):
        case [x0, y0, x1, y1] if x0 < x1 and y0 < y1:
            return x0, y0, x1, y1
    raise FreesamError(f"--box takes X0,Y0,X1,Y1 with X0 < X1 and Y0 < Y1, not {_shown(row)}")
