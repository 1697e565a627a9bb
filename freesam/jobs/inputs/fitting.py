"""Fitting an item's prompts to its image."""

from dataclasses import replace
from typing import NamedTuple

from freesam.jobs.work import Item, Outcome
from freesam.masks.records import Prompt


class Fitted(NamedTuple):
    prompts: list[Prompt] | None  # those that can be used, in pixels
    errors: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


def fit_prompts(item: Item, height: int, width: int) -> Fitted | Outcome:
    """An Outcome if the item cannot be used."""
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
    return Fitted(None if item.prompts is None else prompts, tuple(errors))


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
