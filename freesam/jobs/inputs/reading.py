"""An item's pixels, and its prompts in those pixels."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from freesam.errors import FreesamError
from freesam.io.images import as_array, read_page
from freesam.jobs.work import Item, Outcome, Settings
from freesam.masks.records import Prompt


@dataclass(frozen=True, eq=False)
class Loaded:
    item: Item
    pixels: np.ndarray  # H x W x 3 uint8
    prompts: list[Prompt] | None  # those that can be used
    errors: tuple[str, ...]
    warnings: tuple[str, ...]


def with_pixels(item: Item, images: Mapping[str, Any]) -> Item | Outcome:
    """An item that names one of `images`, with that image. An Outcome if it cannot be used."""
    try:
        # A copy, since the job reads ahead and the caller may reuse one buffer for all.
        return replace(item, pixels=np.array(as_array(images[item.path.as_posix()]), order="C"))
    except FreesamError as error:
        return Outcome(item, errors=(f"{item.path}: {error}",))


def read_item(item: Item, settings: Settings, max_pixels: int | None) -> Loaded | Outcome:
    """An Outcome if the item cannot be used."""
    try:
        pixels, pages = (
            (item.pixels, 1)
            if item.pixels is not None
            else read_page(item.path, page=item.page or 0, bands=settings.bands, max_pixels=max_pixels)
        )
    except FreesamError as error:
        return Outcome(item, errors=(str(error),))
    height, width = pixels.shape[:2]
    if item.size not in (None, (height, width)):
        made_for = f"{item.size[1]} x {item.size[0]}" if item.size else ""
        message = f"{item.path}: the upright image is {width} x {height}, but its prompts are for {made_for}"
        return Outcome(item, errors=(message,))
    prompts, errors = [], []
    for prompt in item.prompts or ():
        prompt = _in_pixels(prompt, width, height)
        if part := _outside(prompt, width, height):
            source = f" ({prompt.origin})" if prompt.origin else ""
            size = f"which is {width} pixels wide and {height} high"
            errors.append(f"{item.path}: {part}{source} is outside the image, {size}")
            # Command-line prompts are identified by their order, so none may be dropped.
            if not prompt.origin:
                return Outcome(item, errors=(errors[-1],))
        else:
            prompts.append(prompt)
    unread = f"{item.path}: only the first of its {pages} pages is read; --page chooses another, or all"
    warnings = (unread,) if pages > 1 and item.page is None else ()
    return Loaded(item, pixels, None if item.prompts is None else prompts, tuple(errors), warnings)


def _in_pixels(prompt: Prompt, width: int, height: int) -> Prompt:
    if not prompt.relative:
        return prompt
    box = prompt.box and (
        prompt.box[0] * width,
        prompt.box[1] * height,
        prompt.box[2] * width,
        prompt.box[3] * height,
    )
    points = tuple((x * width, y * height, label) for x, y, label in prompt.points)
    return replace(prompt, box=box, points=points, relative=False)


def _outside(prompt: Prompt, width: int, height: int) -> str | None:
    """A point outside the image, or a box that lies wholly outside it."""
    for x, y, _ in prompt.points:
        if not (0 <= x < width and 0 <= y < height):
            return f"point {x:g},{y:g}"
    if prompt.box is not None:
        x0, y0, x1, y1 = prompt.box
        if x1 <= 0 or y1 <= 0 or x0 >= width or y0 >= height:
            return f"box {x0:g},{y0:g},{x1:g},{y1:g}"
    return None
