"""Label Studio's JSON and JSON-MIN exports: a list of tasks, whose regions are in percent of the image."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from freesam.errors import FreesamError
from freesam.io.prompts.entries import Entry, Image, Note, Source
from freesam.io.prompts.shapes import annotated, around, rotated, vertices
from freesam.io.prompts.values import box, image_size, need, number, text
from freesam.masks.records import Box, Prompt

Record = dict[str, Any]

_WORK = ("annotations", "completions", "predictions")  # completions is the older name of annotations
_PLACES = {"x", "points", "rle", "sequence", "vertices", "imageDataURL"}  # a result without any is no region
_IMAGE_URL = re.compile(r".*\.(jpe?g|png|bmp|gif|tiff?|webp|avif|heic)([?#].*)?", re.IGNORECASE)


def recognises(record: Record) -> bool:
    is_task = isinstance(record.get("data"), dict) and any(key in record for key in _WORK)
    return is_task or any("original_width" in value for value in _listed_values(record))


def entries(record: Record, origin: str, source: Source) -> Iterator[Entry]:
    if not isinstance(record.get("data"), dict):  # JSON-MIN has the data and the values side by side
        data, regions = record, _merge_by_place(_listed_values(record))
    else:
        versions: list[Record] = next(filter(None, (_submitted(record.get(key)) for key in _WORK)), [{}])
        if len(versions) > 1:
            choice = "its ground truth" if versions[-1].get("ground_truth") else "the latest"
            yield Note(f"{origin}: the task has {len(versions)} annotations; {choice} is used", problem=False)
        data, regions = record["data"], regions_of(versions[-1])
    url = _image_url(data)
    yield from annotated(Image(url, url, origin), regions, prompt_of)


def _objects(value: Any) -> list[Record]:
    return [one for one in value if isinstance(one, dict)] if isinstance(value, list) else []


def _listed_values(record: Record) -> list[Record]:
    return [one for value in record.values() for one in _objects(value) if one.keys() & _PLACES]


def _submitted(versions: Any) -> list[Record]:
    """The best is last."""
    kept = [one for one in _objects(versions) if not (one.get("was_cancelled") or one.get("skipped"))]
    return sorted(kept, key=lambda one: (bool(one.get("ground_truth")), str(one.get("created_at"))))


def regions_of(annotation: Record) -> list[Record]:
    """A region has one result for its shape, and may have others with the same id for its labels."""
    results = [one for one in _objects(annotation.get("result")) if isinstance(one.get("value"), dict)]
    return _merge_by_place([one | one["value"] for one in results if one["value"].keys() & _PLACES])


def _merge_by_place(values: list[Record]) -> list[Record]:
    regions: dict[str, Record] = {}
    for value in values:
        place = str([value.get(key) for key in ("id", "x", "y", "width", "height", "rotation", "points")])
        regions[place] = value | regions.get(place, {})
    return list(regions.values())


def _image_url(data: Record) -> str:
    """The labelling configuration, which is not exported, chooses the field."""
    texts = {key: value for key, value in data.items() if isinstance(value, str)}
    keys = [key for key in texts if _IMAGE_URL.fullmatch(texts[key])] or texts.keys() & {"image"}
    if len(urls := {texts[key] for key in keys}) != 1:
        raise FreesamError(
            f"its image may be {' or '.join(keys)}" if urls else "its data names no single image"
        )
    return urls.pop()


def prompt_of(region: Record) -> Prompt:
    size = image_size(region.get("original_height"), region.get("original_width"))
    angle = math.radians(number(region.get("rotation") or 0, "rotation"))
    if number(region.get("image_rotation") or 0, "image_rotation"):
        raise FreesamError(
            "it was drawn on a rotated view (image_rotation): turn the view back and update it"
        )
    if angle and size is None:
        raise FreesamError("a rotated region needs original_width and original_height")
    height, width = size or (1, 1)
    labels = next((value for key, value in region.items() if key.endswith("labels") and value), [None])
    label, score = labels[0] if isinstance(labels, list) else labels, region.get("score")
    prompt = Prompt(
        relative=size is None,
        category=None if label is None else text(label, "the label"),
        score=None if score is None else number(score, "score"),
        size=size,
    )

    def scaled(x: Any, y: Any) -> complex:
        return complex(number(x, "x") * width / 100, number(y, "y") * height / 100)

    if "points" in region:
        points = vertices(need(region, "points", list))
        return replace(prompt, box=around([scaled(point.real, point.imag) for point in points]))
    if "x" not in region:
        raise FreesamError("only rectangles, ellipses, polygons and keypoints can be prompts")
    at = scaled(region["x"], need(region, "y"))
    if "radiusX" in region:
        return replace(prompt, box=_ellipse(at, scaled(region["radiusX"], need(region, "radiusY")), angle))
    if "height" not in region and "rectanglelabels" not in region:  # a keypoint's width is that of its dot
        return replace(prompt, points=((at.real, at.imag, 1),))
    extent = scaled(need(region, "width"), need(region, "height"))
    corners = box([at.real, at.imag, extent.real, extent.imag], "xywh", ("x", "y", "width", "height"))
    return replace(prompt, box=rotated(corners, angle, pivot=at))


def _ellipse(centre: complex, radii: complex, angle: float) -> Box:
    cos, sin = math.cos(angle), math.sin(angle)
    reach = complex(
        math.hypot(radii.real * cos, radii.imag * sin), math.hypot(radii.real * sin, radii.imag * cos)
    )
    return around([centre - reach, centre + reach])
