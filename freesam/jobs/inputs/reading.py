"""An item's pixels, and its prompts in those pixels."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from freesam.errors import FreesamError, first_line, prefixed
from freesam.io.georeference import georeference_of
from freesam.io.images import as_picture, decoded_bytes, read_picture
from freesam.io.images.raster import Picture
from freesam.io.outputs.yolo_dataset import is_linkable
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
    no_data: np.ndarray | None = None  # H x W bool
    is_linkable: bool = False  # whether a dataset can link to its file


@dataclass(frozen=True)
class _InMemory(Item):
    picture: Picture = field(kw_only=True, compare=False)  # whose pixels are the item's


def with_pixels(item: Item, images: Mapping[str, Any]) -> Item | Outcome:
    """An item that names one of `images`, with that image. An Outcome if it cannot be used."""
    try:
        picture = as_picture(images[item.path.as_posix()])
    except FreesamError as error:
        return Outcome(item, errors=(f"{item.path}: {error}",))
    # A copy, since the job reads ahead and the caller may reuse one buffer for all.
    pixels = np.array(picture.pixels, order="C")
    picture = picture._replace(
        pixels=pixels, warnings=tuple(f"{item.path}: {text}" for text in picture.warnings)
    )
    return _InMemory(**vars(replace(item, pixels=pixels)), picture=picture)


def item_bytes(item: Item, settings: Settings, max_pixels: int | None) -> int:
    """About how much memory `read_item` will fill, without decoding anything."""
    if item.pixels is not None:
        return item.pixels.nbytes
    return decoded_bytes(item.path, item.page or 0, settings.bands, max_pixels)


def read_item(item: Item, settings: Settings, max_pixels: int | None) -> Loaded | Outcome:
    """An Outcome if the item cannot be used."""
    try:
        pixels, no_data, pages, warnings, is_as_stored = _picture(item, settings, max_pixels)
        with prefixed(item.path):
            prompts, errors = fit_prompts(item, *pixels.shape[:2])
            if settings.format == "geojson":  # fail before the model's work
                georeference_of(item.path, item.page or 0)
        can_link = bool(item.split) and item.pixels is None and is_as_stored and is_linkable(item.path)
    except FreesamError as error:
        return Outcome(item, errors=(str(error),))
    except OSError as error:
        return Outcome(item, errors=(f"{item.path}: {first_line(error)}",))
    if pages > 1 and item.page is None:
        warnings += (
            f"{item.path}: only the first of its {pages} pages is read; --page chooses another, or all",
        )
    return Loaded(item, pixels, prompts, errors, warnings, no_data, can_link)


def _picture(item: Item, settings: Settings, max_pixels: int | None) -> Picture:
    if isinstance(item, _InMemory):
        return item.picture
    return read_picture(
        item.path, page=item.page or 0, bands=settings.bands, max_pixels=max_pixels, stretch=settings.stretch
    )
