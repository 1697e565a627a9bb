"""A video predictor's frames and their features, made when they are needed."""

import contextlib
import os
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

import numpy as np
from torch import Tensor

from freesam.errors import FreesamError
from freesam.io.images import as_array
from freesam.io.video import Frames
from freesam.models.sam2.model import Sam2
from freesam.models.sam2.segmenter import Sam2Segmenter
from freesam.models.sam2.video.heads import Features
from freesam.tracking.encoding import Encoding

_AHEAD = 4  # frames


class LazyFrames:
    """A state's `images`: each frame as the encoder's input [3, S, S]. Threads decode the next few."""

    def __init__(self, model: Sam2, source: Any) -> None:
        """source: what `Frames` reads, or a sequence of images."""
        is_decoded = isinstance(source, Sequence | np.ndarray) and not isinstance(source, str | bytes)
        self._segmenter, self._frames = Sam2Segmenter(model), source if is_decoded else Frames(source)
        is_folder = not is_decoded and not isinstance(source, bytes) and os.path.isdir(source)
        self._readers = ThreadPoolExecutor(_AHEAD if is_folder else 1, "freesam-frames")
        self._cache: dict[int, Future[np.ndarray]] = {}
        self._last = -1

    def __len__(self) -> int:
        return len(self._frames)

    def pixels(self, index: int) -> np.ndarray:
        index, known = range(len(self))[index], self._cache
        step = -1 if index == self._last - 1 else 1
        wanted = (at for at in range(index, index + step * (_AHEAD + 1), step) if 0 <= at < len(self))
        self._cache = {at: known.get(at) or self._readers.submit(_read, self._frames, at) for at in wanted}
        self._last = index
        return self._cache[index].result()

    def __getitem__(self, index: int) -> Tensor:
        return self._segmenter.prepare_frame(self.pixels(index))[0]

    def __deepcopy__(self, memo: object) -> Self:
        return self  # it never changes, and threads cannot be copied


def _read(frames: Any, index: int) -> np.ndarray:
    return as_array(frames[index])


def _encoding(model: Sam2, state: dict[str, Any], frame: int) -> Encoding:
    """Other programs put their own sequence of tensors in `images`, and empty `cached_features`."""
    if isinstance(known := state["cached_features"].get(frame), Encoding):
        return known
    if isinstance(images := state["images"], LazyFrames):
        return Encoding(model, lambda: images[frame][None])
    image = images[frame].to(model.device)[None]
    return Encoding(model, image.float, reads=image)


def features_of(model: Sam2, state: dict[str, Any], frame: int) -> Features:
    encoding = _encoding(model, state, frame)
    state["cached_features"] = {frame: encoding}
    return encoding.features()


def encode_ahead(model: Sam2, state: dict[str, Any], current: int, frame: int) -> None:
    """On a GPU, start on a frame that will be needed next. If it cannot be read, that is raised then."""
    if model.device.type == "cuda":
        with contextlib.suppress(FreesamError):
            kept = {at: one for at, one in state["cached_features"].items() if at == current}
            state["cached_features"] = kept | {frame: _encoding(model, state, frame)}
