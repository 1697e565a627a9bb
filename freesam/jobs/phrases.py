"""A job's model when it is prompted with phrases."""

from typing import Any

from freesam.jobs.batches import checked_device, end_job
from freesam.jobs.finishing import Segmented, failure, segmented
from freesam.jobs.inputs.reading import Loaded
from freesam.jobs.work import Outcome, RunOptions, Settings
from freesam.masks.cleaning import clipped
from freesam.masks.records import Mask
from freesam.segmentation.phrases import PhraseFinder
from freesam.torch_state import torch_defaults


class PhraseModel:
    """Takes the place of a `JobModel`."""

    batch_size = 1

    @torch_defaults()
    def __init__(self, settings: Settings, options: RunOptions) -> None:
        device, self._settings = checked_device(settings, options), settings
        try:
            self._finder = PhraseFinder(settings.model, settings.text, device, settings.precision)
        except Exception as error:
            end_job("the model", error)

    @torch_defaults()
    def start(self, batch: list[Loaded]) -> list[Any]:
        """Each image's masks, or an error message."""
        return [self._masks(one) for one in batch]

    def finish(self, one: Loaded, masks: Any) -> Segmented | Outcome:
        if isinstance(masks, str):
            return Outcome(one.item, errors=(f"{one.item.path}: {masks}",))
        return segmented(one, masks, self._settings)

    def _masks(self, one: Loaded) -> list[Mask] | str:
        try:
            masks = self._finder.find(one.pixels, self._settings.cleaning.min_score)
            kept = masks if one.no_data is None else (clipped(mask, one.no_data) for mask in masks)
            return [mask for mask in kept if mask.area]
        except Exception as error:
            return failure(error)
