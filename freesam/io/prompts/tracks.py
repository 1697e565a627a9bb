"""The prompt file of `freesam track`, as docs/video.md specifies it."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from freesam.errors import FreesamError, prefixed
from freesam.io.prompts import json_files, values
from freesam.io.prompts.entries import Note, Source
from freesam.masks.records import Point, Prompt

_KEYS = "video", "frame", "id", "box", "points", "labels", "mask", "category_id", "name"


@dataclass(frozen=True)
class FramePrompt:
    """A box and points, or else a mask, on one frame. A mask without an id stands for all its objects."""

    prompt: Prompt  # whose id is the object's
    frame: int = 0
    mask: Path | None = None
    video: str | None = None  # None: every video


def read_frame_prompts(path: Path) -> list[FramePrompt]:
    """Raises at the first bad entry: tracking without it would be wasted."""
    found = []
    for origin, record in _records(path):
        with prefixed(origin):
            found.append(_frame_prompt(record, origin, path.parent))
    if not found:
        raise FreesamError(f"{path} holds no prompts")
    return found


def _records(path: Path) -> Iterator[tuple[str, Any]]:
    for origin, record in json_files.records(Source(path, str(path))):
        match record:
            case Note(message):
                raise FreesamError(message)
            case {"objects": list(objects), **rest}:
                shared = {key: rest[key] for key in _KEYS if key in rest}
                for number, one in enumerate(objects, 1):
                    yield f"{origin}, object {number}", shared | one if isinstance(one, dict) else one
            case _:
                yield origin, record


def _frame_prompt(record: Any, origin: str, folder: Path) -> FramePrompt:
    if not isinstance(record, dict):
        raise FreesamError(f"{values.shown(record)} is not an object")
    record = {key: value for key, value in record.items() if value is not None}
    for key in record:
        if key not in _KEYS:
            raise FreesamError(f"unknown key {values.shown(key)}: use {', '.join(_KEYS)}")
    box = values.box(record["box"], "xyxy", ("x0", "y0", "x1", "y1")) if "box" in record else None
    points = _points(record.get("points", []), record.get("labels"))
    mask = folder / values.need(record, "mask", str) if "mask" in record else None
    if bool(box or points) == bool(mask):
        raise FreesamError("give a box, points or both, or else a mask")
    if mask is None:
        values.need(record, "id")
    video, name = (values.text(record[key], key) if key in record else None for key in ("video", "name"))
    number, category = _whole(record, "id", 1), _whole(record, "category_id", 0)
    prompt = Prompt(box, points, id=number, category_id=category, category=name, origin=origin)
    if problem := values.normalized_part(prompt):
        raise FreesamError(problem)
    return FramePrompt(prompt, _whole(record, "frame", 0) or 0, mask, video)


def _whole(record: dict[str, Any], key: str, least: int) -> int | None:
    if key not in record:
        return None
    if (number := values.integer(record[key], key)) < least:
        raise FreesamError(f"{key} is {number}, and must be {least} or more")
    return number


def _points(points: Any, labels: Any) -> tuple[Point, ...]:
    if not isinstance(points, list) or not all(isinstance(one, list) and len(one) == 2 for one in points):
        raise FreesamError(f"points is {values.shown(points)}, and must be a list of [x, y]")
    labels = [1] * len(points) if labels is None else labels
    if not isinstance(labels, list) or len(labels) != len(points) or any(one not in (0, 1) for one in labels):
        raise FreesamError(f"labels is {values.shown(labels)}, and must hold a 1 or a 0 for each point")
    pairs = zip(points, labels, strict=True)
    return tuple((values.number(x, "x"), values.number(y, "y"), int(label)) for (x, y), label in pairs)
