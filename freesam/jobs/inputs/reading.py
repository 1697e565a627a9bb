"""An item's pixels, and its prompts in those pixels."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from freesam.errors import FreesamError
from freesam.io.images import as_array, read_page
from freesam.jobs.inputs.fitting import fit_prompts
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
    fitted = fit_prompts(item, *pixels.shape[:2])
    if isinstance(fitted, Outcome):
        return fitted
    unread = f"{item.path}: only the first of its {pages} pages is read; --page chooses another, or all"
    warnings = (unread,) if pages > 1 and item.page is None else ()
    return Loaded(item, pixels, fitted.prompts, fitted.errors, warnings + fitted.warnings)
