"""Which prompts each video gets, and what they are in the tracker's terms."""

import os
from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from freesam.errors import FreesamError
from freesam.io.outputs.davis import LARGEST_ID
from freesam.io.prompts.mask_images import read_masks
from freesam.io.prompts.tracks import FramePrompt
from freesam.io.prompts.values import require_size
from freesam.jobs.inputs.fitting import fit_prompts
from freesam.jobs.report import JobReport, log, note_error
from freesam.jobs.work import Video
from freesam.masks.records import Prompt


def with_prompts(videos: list[Video], prompts: list[FramePrompt], report: JobReport) -> list[Video]:
    """Those that have any."""
    known: dict[str, set[str]] = defaultdict(set)
    for video in videos:
        stem = video.file_name if os.path.isdir(video.path) else os.path.splitext(video.file_name)[0]
        for alias in video.file_name, stem, video.path.as_posix(), os.path.abspath(video.path):
            known[alias].add(video.name)
    named: dict[str | None, list[FramePrompt]] = defaultdict(list)
    for one in prompts:
        named[one.video].append(one)
    shared, own = named.pop(None, []), defaultdict[str, list[FramePrompt]](list)
    for reference, group in named.items():
        if len(names := known[str(reference)]) == 1:
            own[min(names)] += group
        else:
            cause = (
                f"could be any of {len(names)} inputs: give its path" if names else "is not among the inputs"
            )
            note_error(report, f"{group[0].prompt.origin}: the video {reference} {cause}")
    kept = [
        replace(one, frame_prompts=(*shared, *own[one.name])) for one in videos if shared or own[one.name]
    ]
    if count := len(videos) - len(kept):
        log.warning("left out %d video%s that the prompt file does not name", count, "s" * (count > 1))
    return kept


@dataclass
class Objects:
    """What to track in one video."""

    prompts: dict[int, dict[int, dict[str, Any]]] = field(default_factory=dict)  # by frame, then by id
    categories: dict[int, int] = field(default_factory=dict)  # by id
    names: dict[int, str] = field(default_factory=dict)  # by category


def objects_of(video: Video, size: tuple[int, int], format: str) -> Objects:
    """Raises if any prompt does not fit frames of this height and width."""
    objects, described = Objects(), defaultdict(list)
    for one in video.frame_prompts:
        for number, prompt in _for_the_tracker(one, video, size).items():
            on_frame = objects.prompts.setdefault(one.frame, {})
            if number in on_frame:
                raise FreesamError(
                    f"object {number} has a second prompt on frame {one.frame} ({one.prompt.origin})"
                )
            if format == "davis" and number > LARGEST_ID:
                raise FreesamError(
                    f"a palette PNG holds ids up to {LARGEST_ID}, not {number}: use --format coco"
                )
            on_frame[number] = prompt
            described[number].append(one.prompt)
    _categorize(objects, described, first=int(format == "coco"))
    return objects


def _for_the_tracker(one: FramePrompt, video: Video, size: tuple[int, int]) -> dict[int, dict[str, Any]]:
    prompt, number = one.prompt, int(one.prompt.id or 0)
    if one.mask is None:
        for error in fit_prompts(replace(video, prompts=(prompt,)), *size)[1]:
            raise FreesamError(error.removeprefix(f"{video.path}: "))
        given: dict[str, Any] = {"box": np.array(prompt.box, np.float32)} if prompt.box else {}
        if prompt.points:
            rows = np.array(prompt.points, np.float32)
            given |= {"points": rows[:, :2].copy(), "labels": rows[:, 2].astype(np.int32)}
        return {number: given}
    masks = read_masks(one.mask)
    first = masks[min(masks)]
    require_size(size, (first.shape[0], first.shape[1]), f"the mask {one.mask} is")
    if number and len(masks) > 1 and number not in masks:
        raise FreesamError(f"the mask {one.mask} has several objects, and none has the value {number}")
    masks = {number: masks.get(number, first)} if number else masks
    return {key: {"mask": mask} for key, mask in masks.items()}


def _categorize(objects: Objects, described: dict[int, list[Prompt]], first: int) -> None:
    """An object without a category is a category of its own, numbered as it is but from `first`."""
    has_categories = any(one.category_id is not None for group in described.values() for one in group)
    for number, group in sorted(described.items()):
        stated = {one.category_id for one in group if one.category_id is not None}
        if has_categories and len(stated) != 1:
            raise FreesamError(
                f"object {number} needs one category_id, as some are given, but has {len(stated)}"
            )
        objects.categories[number] = category = min(stated, default=number - 1 + first)
        for name in filter(None, (one.category for one in group)):
            objects.names.setdefault(category, name)
    for number, category in objects.categories.items():
        objects.names.setdefault(category, str(category) if has_categories else f"object {number}")
