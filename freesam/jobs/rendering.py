"""From masks to the bytes of a job's files, as docs/outputs.md specifies them. Nothing is written here."""

import io
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from freesam.errors import FreesamError
from freesam.io.georeference import georeference_of
from freesam.io.outputs.amg import METADATA, OVERLAY, mask_png, metadata_csv, records_json
from freesam.io.outputs.coco import ANNOTATIONS, coco_part, merged
from freesam.io.outputs.geojson import geojson_text
from freesam.io.outputs.labels import labels_png, labels_tiff, paint
from freesam.io.outputs.overlay import draw_overlay
from freesam.io.outputs.yolo import class_lines, outer_polygon, yolo_text
from freesam.io.outputs.yolo_dataset import DATA, data_yaml, image_copy, training_polygon
from freesam.jobs.work import Content, Item, Link, Outcome, Settings
from freesam.masks.records import Mask

_NAMED = 5  # the most masks that one warning lists


def uses_pixels(settings: Settings, is_linkable: bool) -> bool:
    return settings.overlay or (settings.format == "yolo-dataset" and not is_linkable)


def render(item: Item, pixels: np.ndarray, masks: list[Mask], settings: Settings) -> Outcome:
    """pixels: H x W x 3 uint8, or H x W x 0 unless it `uses_pixels`. May be called from any thread."""
    size, name, tolerance = (pixels.shape[0], pixels.shape[1]), item.name, settings.cleaning.simplify
    from_file = item.prompts is not None and all(prompt.origin for prompt in item.prompts)
    has_facts = from_file or bool(settings.text)  # such as a category and a score
    files: dict[str, Content] = {}
    part, warnings = "", []
    if settings.format in ("coco", "yolo", "yolo-dataset", "geojson"):
        numbered, masks = masks, [mask for mask in masks if mask.area]
        if empty := [index for index, mask in enumerate(numbered) if not mask.area]:
            warnings.append(f"left out for being empty: {naming(numbered, empty)}")
        if settings.format == "coco":
            part = coco_part(masks, size, polygons=settings.polygons, tolerance=tolerance)
        elif settings.format == "yolo":
            files[f"{name}.txt"] = yolo_text(masks, size, outer_polygon, tolerance)
        elif settings.format == "yolo-dataset":
            link = item.path.suffix.lower(), Link(os.path.realpath(item.path))
            suffix, image = image_copy(pixels, item.path) if pixels.size else link
            files[f"images/{item.split}/{name}{suffix}"] = image
            files[f"labels/{item.split}/{name}.txt"] = yolo_text(masks, size, training_polygon, tolerance)
        else:
            place = georeference_of(item.path, item.page or 0)
            files[f"{name}.geojson"] = geojson_text(numbered, place, tolerance)
    elif settings.format == "png":
        files = {f"{name}/{index}.png": mask_png(mask, size) for index, mask in enumerate(masks)}
        if settings.overlay:
            files[f"{name}/{OVERLAY}"] = _overlay(pixels, masks)
        files[f"{name}/{METADATA}"] = metadata_csv(masks, prompts=has_facts)
    elif settings.format == "rle":
        files[f"{name}.json"] = records_json(masks, size, prompts=has_facts)
    elif settings.format == "labels":
        files, warnings = _label_image(item, masks, size)
        files[f"{name}.csv"] = metadata_csv(masks, prompts=has_facts, labels=True)
    else:
        raise FreesamError(f"unknown format {settings.format!r}")
    summary = "1 mask" if len(masks) == 1 else f"{len(masks)} masks"
    return Outcome(item, summary, files, part, warnings=tuple(f"{item.path}: {text}" for text in warnings))


def whole_job_files(
    settings: Settings, header: Mapping[str, Any], parts: Callable[[], Iterator[tuple[Item, str]]]
) -> Iterator[tuple[str, Iterable[str]]]:
    """The name and text of each file that covers the whole job."""
    if settings.format == "coco":
        yield ANNOTATIONS, merged(header, lambda: ((_coco_image(item), part) for item, part in parts()))
    elif settings.format == "yolo-dataset":
        yield DATA, [data_yaml(header["categories"], {item.split or "" for item, _ in parts()})]
    elif settings.format == "yolo":
        has_classes, name = bool(settings.text), "classes.txt"
        for item, _ in parts():
            has_classes |= any(prompt.category_id is not None for prompt in item.prompts or ())
            if item.name.casefold() == "classes":
                name = "classes.names"
        if has_classes and (lines := class_lines(header.get("categories", ()))):
            yield name, lines


def _coco_image(item: Item) -> dict[str, Any]:
    page = {} if item.page is None else {"page": item.page + 1}
    return {"id": item.image_id, "file_name": item.file_name, **page}


def _overlay(pixels: np.ndarray, masks: list[Mask]) -> bytes:
    prompts = [mask.prompt for mask in masks if mask.prompt is not None]
    points = list(dict.fromkeys(point for prompt in prompts for point in prompt.points))
    boxes = [prompt.box for prompt in prompts if prompt.box is not None]
    file = io.BytesIO()
    draw_overlay(pixels, masks, points, boxes).save(file, "JPEG", quality=90)
    return file.getvalue()


def _label_image(
    item: Item, masks: list[Mask], size: tuple[int, int]
) -> tuple[dict[str, Content], list[str]]:
    labels, unseen = paint(masks, size)
    warnings = [f"empty, or wholly hidden in the label image: {naming(masks, unseen)}"] if unseen else []
    if item.pixels is not None or item.path.suffix.lower() not in (".tif", ".tiff"):
        return {f"{item.name}.png": labels_png(labels)}, warnings
    content, lost = labels_tiff(labels, item.path, item.page or 0)
    if lost is not None:
        warnings.append(f"the label image has no georeferencing: {lost}")
    return {f"{item.name}.tif": content}, warnings


def naming(masks: Sequence[Mask], indices: list[int]) -> str:
    names = []
    for index in indices[:_NAMED]:
        prompt = masks[index].prompt
        names.append(f"mask {index}" + (f" ({prompt.origin})" if prompt and prompt.origin else ""))
    return ", ".join(names) + (f" and {len(indices) - _NAMED} more" if len(indices) > _NAMED else "")
