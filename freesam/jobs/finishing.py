"""What happens to an image's masks after the model: cleaning, filtering and rendering. Imports no torch."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from freesam import memory
from freesam.errors import FreesamError, first_line
from freesam.jobs.inputs.reading import Loaded
from freesam.jobs.rendering import naming, render, uses_pixels
from freesam.jobs.work import Cleaning, Outcome, Settings
from freesam.masks.cleaning import clipped, largest_piece, without_small_regions
from freesam.masks.packed import PackedMasks
from freesam.masks.records import Mask

Store = Callable[[Outcome], Outcome]


class Segmented(NamedTuple):
    image: Loaded
    masks: list[Mask] | PackedMasks


def finish(made: Segmented, settings: Settings, store: Store | None = None) -> Outcome:
    one, masks = made
    try:
        masks = masks.unpack(one.prompts or []) if isinstance(masks, PackedMasks) else masks
        masks, warnings = _without_no_data(one, masks)
        masks, dropped = _cleaned(masks, (one.pixels.shape[0], one.pixels.shape[1]), settings.cleaning)
        outcome = render(one.item, one.pixels, [m for i, m in enumerate(masks) if i not in dropped], settings)
        if dropped:
            outcome = replace(outcome, summary=f"{outcome.summary} ({len(dropped)} filtered out)")
            if settings.format == "yolo-dataset" and len(dropped) == len(masks):
                warnings += (f"{one.item.path}: every mask was filtered out, so it is a negative example",)
            elif one.prompts and not one.prompts[0].origin:  # only their order tells them apart
                warnings += (f"{one.item.path}: filtered out {naming(masks, sorted(dropped))}",)
        outcome = replace(outcome, warnings=warnings + outcome.warnings)
    except Exception as error:
        outcome = failed(one, error)
    outcome = with_notes(one, outcome)
    return outcome if store is None else store(outcome)


def segmented(one: Loaded, masks: list[Mask] | PackedMasks, settings: Settings) -> Segmented:
    """Without the pixels, if only their size is needed."""
    is_needed = uses_pixels(settings, one.is_linkable)
    return Segmented(one if is_needed else replace(one, pixels=one.pixels[..., :0].copy()), masks)


def with_notes(one: Loaded, made: Outcome) -> Outcome:
    """With the errors and warnings from reading the image."""
    return replace(made, errors=one.errors + made.errors, warnings=one.warnings + made.warnings)


def failed(one: Loaded, error: Exception) -> Outcome:
    return Outcome(one.item, errors=(f"{one.item.path}: {failure(error)}",))


def failure(error: Exception, advice: memory.Advice = memory.IMAGE) -> str:
    """The message for an error that affects only one image or video. Any other error is re-raised."""
    if isinstance(error, FreesamError):
        return first_line(error)
    if memory.is_out_of_memory(error):
        return memory.out_of_memory_line(error, advice)
    raise error


def _cleaned(masks: list[Mask], size: tuple[int, int], how: Cleaning) -> tuple[list[Mask], set[int]]:
    """All the masks, and the indices of those to leave out."""
    if how.min_mask_region_area:
        masks = [without_small_regions(m, size, how.min_mask_region_area) if m.area else m for m in masks]
    if how.keep_largest:
        masks = [largest_piece(mask, size) for mask in masks]
    most = how.max_mask_area * (size[0] * size[1] if how.max_mask_area < 1 else 1)
    return masks, {
        index
        for index, mask in enumerate(masks)
        if (how.pred_iou_thresh and mask.predicted_iou <= how.pred_iou_thresh) or (most and mask.area > most)
    }


def _without_no_data(one: Loaded, masks: list[Mask]) -> tuple[list[Mask], tuple[str, ...]]:
    """Prompted masks without their no-data, and a warning if nothing else is in some."""
    if one.no_data is None or one.prompts is None:
        return masks, ()
    rests = [clipped(mask, one.no_data) for mask in masks]
    lost = sum(mask.area > 0 and rest.area == 0 for mask, rest in zip(masks, rests, strict=True))
    subject = (
        "1 mask is empty because its prompt is"
        if lost == 1
        else f"{lost} masks are empty because their prompts are"
    )
    return rests, (f"{one.item.path}: {subject} on no-data",) if lost else ()
