"""A job's tracker."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from freesam.jobs.batches import end_job, load_model
from freesam.jobs.options import checking
from freesam.jobs.work import RunOptions, Settings
from freesam.models.family import Model
from freesam.tracking.tracker import Tracker


class TrackingModel:
    def __init__(self, settings: Settings, options: RunOptions, model: Model = None) -> None:
        model = load_model(settings, options, model)
        try:
            with checking():
                self._tracker = Tracker(model)
        except Exception as error:
            end_job("the model", error)

    def masks(
        self, frames: Iterable[np.ndarray], prompts: dict[int, dict[int, dict[str, Any]]]
    ) -> Iterator[dict[int, np.ndarray]]:
        """Of one video."""
        self._tracker.reset()
        yield from self._tracker.track(frames, prompts)
