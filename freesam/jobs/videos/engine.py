"""The job loop for videos. Threads decode and write frames while the calling thread tracks."""

import itertools
import os
import shutil
import tempfile
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from freesam import memory
from freesam.errors import FreesamError, prefixed
from freesam.io.video import open_video
from freesam.io.video.frame import Frame
from freesam.io.video.prefetch import prefetched
from freesam.jobs.finishing import failure
from freesam.jobs.report import FrameProgress
from freesam.jobs.videos.prompts import Objects, objects_of
from freesam.jobs.videos.writer import Writer
from freesam.jobs.work import Item, Outcome, RunOptions, TrackSettings, Video
from freesam.models.family import Model

if TYPE_CHECKING:
    from freesam.jobs.videos.model import TrackingModel

# A queue on either side of the tracker is full at this many frames, or once they are this large.
_WINDOW, _WINDOW_BYTES = 16, 128 << 20


class _ReadAhead:
    """A video's frames, which end quietly at any damage."""

    def __init__(self, stack: ExitStack, path: Path) -> None:
        frames, self.total = open_video(path, ahead=4)
        self.first = next(stack.enter_context(closing(frames)))
        self.window = max(2, min(_WINDOW, _WINDOW_BYTES // self.first.pixels.nbytes))
        self._later = stack.enter_context(closing(prefetched(frames, self.window)))
        self.taken: deque[Frame] = deque()  # those that the tracker has, and has not yet answered
        self.damage: str | None = None

    def pixels(self) -> Iterator[np.ndarray]:
        try:
            for frame in itertools.chain([self.first], self._later):
                self.taken.append(frame)
                yield frame.pixels
        except FreesamError as error:
            self.damage = str(error)


class VideoEngine:
    def __init__(
        self,
        settings: TrackSettings,
        options: RunOptions,
        model: Model = None,
        progress: FrameProgress | None = None,
    ) -> None:
        self.settings, self.options, self._given, self._progress = settings, options, model, progress

    @cached_property
    def model(self) -> "TrackingModel":
        """Loaded at the first readable video, so that input errors appear before torch is imported."""
        from freesam.jobs.videos.model import TrackingModel

        return TrackingModel(self.settings, self.options, self._given)

    def outcomes(
        self, items: Iterable[Item], store: Callable[[Outcome], Outcome] = lambda x: x
    ) -> Generator[Outcome, None, None]:
        """In the items' order. An outcome's files are in the staging folder until `store` moves them."""
        for video in items:
            assert isinstance(video, Video)
            yield store(self._outcome(video))

    def _outcome(self, video: Video) -> Outcome:
        with ExitStack() as stack:
            try:
                frames = _ReadAhead(stack, video.path)
                height, width, _ = frames.first.pixels.shape
                with prefixed(video.path):
                    objects = objects_of(video, (height, width), self.settings.format)
            except FreesamError as error:
                return Outcome(video, errors=(str(error),))
            model, folder = self.model, self._new_folder()
            try:
                with ExitStack() as writing:
                    writer = Writer(writing, folder, self.settings, objects, frames.first, frames.window)
                    for masks in model.masks(frames.pixels(), objects.prompts):
                        writer.add(frames.taken.popleft(), masks)
                        if self._progress is not None:
                            self._progress(str(video.path), writer.count, frames.total)
                    writer.finish()
            except Exception as error:
                shutil.rmtree(folder, ignore_errors=True)
                return Outcome(video, errors=(f"{video.path}: {failure(error, memory.OBJECTS)}",))
        return _finished(video, objects, writer, frames.damage)

    def _new_folder(self) -> Path:
        """One for each attempt, because a Ray worker may die and try again."""
        if not os.path.isdir(staging := self.settings.staging):
            raise FreesamError(f"a worker's machine has no folder {staging}: put the output on a shared disk")
        return Path(tempfile.mkdtemp(dir=staging))


def _finished(video: Video, objects: Objects, writer: Writer, damage: str | None) -> Outcome:
    count, errors = writer.count, []
    frames = f"{count} frame{'s' * (count != 1)}"
    if damage is not None:
        errors.append(f"{damage}; kept the results of the first {frames}")
    elif (last := max(objects.prompts)) >= count:
        errors.append(f"{video.path}: a prompt is for frame {last}, but the last frame is {count - 1}")
    seen = len({number for frame, prompts in objects.prompts.items() if frame < count for number in prompts})
    files = {f"{video.name}/{os.path.basename(file.path)}": file for file in writer.files}
    return Outcome(video, f"{seen} object{'s' * (seen != 1)} through {frames}", files, errors=tuple(errors))
