"""The checks of a prompt that every route shares."""

import math

from freesam.errors import FreesamError
from freesam.masks.records import Prompt
from freesam.server import limits

_FARTHEST = 1e9  # any farther, and the decoder's float32 may overflow


def require_usable(prompt: Prompt) -> None:
    box, points = prompt.box, prompt.points
    if len(points) > limits.MAX_POINTS:
        raise FreesamError(f"a mask takes {limits.MAX_POINTS} points at most")
    numbers = [*(box or ()), *(number for point in points for number in point)]
    if not all(map(math.isfinite, numbers)):
        raise FreesamError("the prompt holds NaN or infinity")
    if any(abs(number) > _FARTHEST for number in numbers):
        raise FreesamError("the prompt reaches too far outside the image")
    if box is None and not any(label for _, _, label in points):
        raise FreesamError("a prompt needs a box, or a click on the object (label 1)")
    if box is not None and not (box[0] < box[2] and box[1] < box[3]):
        raise FreesamError("a box is X0, Y0, X1, Y1, with X0 < X1 and Y0 < Y1")


def require_inside(prompt: Prompt, size: tuple[int, int]) -> None:
    """A box may extend past the edges, as long as it meets the image."""
    height, width = size
    outside = f"is outside the image, which is {width} pixels wide and {height} high"
    for x, y, _ in prompt.points:
        if not (0 <= x <= width and 0 <= y <= height):
            raise FreesamError(f"point {x:g},{y:g} {outside}")
    if (box := prompt.box) and (min(box[2:]) <= 0 or box[0] >= width or box[1] >= height):
        raise FreesamError(f"box {','.join(f'{number:g}' for number in box)} {outside}")
