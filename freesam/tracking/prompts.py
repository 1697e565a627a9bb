"""Checking what a caller says about an object on a frame."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from freesam.errors import FreesamError
from freesam.models.decoder.prompts import Prompts, as_numbers

_KEYS = ("box", "points", "labels", "mask")


def clicks(
    points: ArrayLike | None, labels: ArrayLike | None, box: ArrayLike | None, scale: Sequence[float]
) -> tuple[Tensor, Tensor]:
    """Points [1, N, 2], multiplied by `scale`, and labels [1, N], on the CPU. A box is the first two."""
    if (points is None) != (labels is None):
        raise FreesamError("points and labels must be given together: 1 is on the object, and 0 is off it")
    places, kinds, corners = (
        as_numbers(*pair) for pair in (("points", points), ("labels", labels), ("box", box))
    )
    places, kinds = (np.zeros(0) if x is None else x for x in (places, kinds))
    if places.size and (places.shape[-1:] != (2,) or places.shape[:-2] not in ((), (1,))):
        raise FreesamError(f"points must be N x 2, as X and Y, not {places.shape}")
    if places.size != 2 * kinds.size:
        raise FreesamError(f"there are {places.size // 2} points and {kinds.size} labels")
    if not np.isin(kinds, (-1, 0, 1, 2, 3)).all():
        raise FreesamError(f"labels must be 1 (on the object) or 0 (off it), not {kinds.ravel().tolist()}")
    if corners is not None:
        if corners.size != 4:
            raise FreesamError(f"a box must be X0, Y0, X1, Y1, not {corners.size} numbers")
        places, kinds = np.append(corners, places), np.append([2, 3], kinds)
    if points is None and box is None:
        raise FreesamError("a prompt needs a box, points and labels, or a mask")
    scaled = (places.reshape(1, kinds.size, 2) * scale).astype(np.float32)
    return torch.from_numpy(scaled), torch.from_numpy(kinds.reshape(1, kinds.size).astype(np.int32))


def drawn(mask: Any) -> Tensor:
    """A mask [H, W] as bool. Any value but zero is the object."""
    values = as_numbers("mask", mask)
    if values is None or values.ndim != 2 or not values.size:
        raise FreesamError(f"a mask must be H x W, not {None if values is None else values.shape}")
    return torch.from_numpy(values != 0)


def read_prompt(prompt: Any, size: tuple[int, int], side: int) -> Prompts | Tensor:
    """`Tracker`'s prompt for a frame of this size: its `clicks` in the model's input, or its `drawn` mask."""
    if not isinstance(prompt, Mapping):
        raise FreesamError(
            f"a prompt must be a dict such as {{'box': [X0, Y0, X1, Y1]}}, not {type(prompt).__name__}"
        )
    if unknown := prompt.keys() - set(_KEYS):
        raise FreesamError(f"a prompt has {', '.join(_KEYS[:-1])} or mask, not {min(map(repr, unknown))}")
    box, points, labels, mask = map(prompt.get, _KEYS)
    if mask is None:
        places, kinds = clicks(points, labels, box, (side / size[1], side / size[0]))
        if not kinds.numel():
            raise FreesamError("the prompt's list of points is empty")
        return Prompts(places, kinds)
    if any(part is not None for part in (box, points, labels)):
        raise FreesamError("a mask is the whole answer for its frame: it cannot come with a box or points")
    if (mask := drawn(mask)).shape != size:
        raise FreesamError(f"the mask's height and width are {tuple(mask.shape)}, and the frame's {size}")
    return mask
