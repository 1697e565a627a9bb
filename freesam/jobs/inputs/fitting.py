"""Fitting an item's prompts to its image."""

from dataclasses import replace

from freesam.errors import FreesamError
from freesam.io.prompts.values import require_size
from freesam.jobs.work import Item
from freesam.masks.records import Prompt


def fit_prompts(item: Item, height: int, width: int) -> tuple[list[Prompt] | None, tuple[str, ...]]:
    """The usable prompts, in pixels, and an error for each of the others. Raises if the item is unusable."""
    prompts, errors = [], []
    require_size((height, width), item.size, "its prompts are for")
    for prompt in item.prompts or ():
        require_size((height, width), prompt.size, "its masks are" if item.masks else "its prompts are for")
        if len(prompt.sides) > 1 and not {height, width} <= set(prompt.sides):
            stated = " x ".join(f"{side:g}" for side in prompt.sides)
            raise FreesamError(f"the upright image is {width} x {height}, but its prompts are for {stated}")
        prompt = _in_pixels(prompt, width, height) if prompt.relative else prompt
        if (misfit := _misfit(prompt, width, height)) is None:
            prompts.append(prompt)
        elif prompt.origin:
            errors.append(f"{item.path}: {misfit}")
        else:  # command-line prompts are identified by their order, so none may be dropped
            raise FreesamError(misfit)
    return None if item.prompts is None else prompts, tuple(errors)


def _in_pixels(prompt: Prompt, width: int, height: int) -> Prompt:
    box = prompt.box
    box = box and (box[0] * width, box[1] * height, box[2] * width, box[3] * height)
    points = tuple((x * width, y * height, label) for x, y, label in prompt.points)
    return replace(prompt, box=box, points=points, relative=False)


def _misfit(prompt: Prompt, width: int, height: int) -> str | None:
    source = f" ({prompt.origin})" if prompt.origin else ""
    outside = f"is outside the image, which is {width} pixels wide and {height} high"
    for x, y, _ in prompt.points:
        if not (0 <= x < width and 0 <= y < height):
            return f"point {x:g},{y:g}{source} {outside}"
    x0, y0, x1, y1 = prompt.box or (0, 0, 1, 1)
    box = f"box {x0:g},{y0:g},{x1:g},{y1:g}{source}"
    if prompt.thousands and max(x1 / width, y1 / height) > 1.25:
        return f"{box} does not fit: {prompt.thousands} was read as thousands, but may be a fraction"
    if source and max(x0, y0) > 1 and abs(x1 - x0 - width) + abs(y1 - y0 - height) < 1e-6:
        return f"{box} may be a point with the image's size: if so, name those image_width and image_height"
    return f"{box} {outside}" if x1 <= 0 or y1 <= 0 or x0 >= width or y0 >= height else None
