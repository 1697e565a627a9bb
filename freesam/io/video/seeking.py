"""A video file's frames in any order."""

import threading
import warnings
from bisect import bisect_left, bisect_right
from collections import OrderedDict
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from freesam.errors import FreesamError
from freesam.io.video.pixels import Upright
from freesam.io.video.stream import VideoStream

if TYPE_CHECKING:
    from av import VideoFrame

# Reaching a frame decodes all since its keyframe. The latest are kept, for a reader that goes backwards.
_CACHE_BYTES = 128 << 20


class SeekableVideo:
    def __init__(self, source: Path | bytes) -> None:
        self._source, self._stream, self._lock = source, VideoStream(source), threading.Lock()
        self._times: list[int] = []
        self._keyframes: list[int] = []
        self._cache: OrderedDict[int, VideoFrame] = OrderedDict()
        self._ahead: Iterator[tuple[int, VideoFrame]] = iter(())
        self._next = -1  # the index that `_ahead` gives next, if it is under way
        try:
            self._count()
        except FreesamError as error:
            if not self._times:
                raise
            warnings.warn(f"{error}; only those are used", stacklevel=3)
        if any(time >= later for time, later in pairwise(self._times)):  # then they identify no frame
            self._keyframes = []

    def _count(self) -> None:
        """Only decoding can tell: a packet may hold no frame, half of one, or a damaged one."""
        for index, frame in enumerate(self._stream.decoded()):
            if not index:
                self._upright = Upright(frame)
                self.size = self._upright.size
                self._room = max(2, _CACHE_BYTES // sum(plane.buffer_size for plane in frame.planes))
            elif frame.key_frame:
                self._keyframes.append(index)
            self._times.append(frame.pts or 0)

    def __len__(self) -> int:
        return len(self._times)

    def read(self, index: int) -> np.ndarray:
        with self._lock:
            if index not in self._cache:
                self._reach(index)
            return self._upright(self._cache[index])

    def _reach(self, index: int) -> None:
        before = bisect_right(self._keyframes, index)
        keyframes = self._keyframes[max(0, before - 2) : before]
        if max(keyframes, default=0) <= self._next <= index and self._advance(index):
            return
        for keyframe in reversed(keyframes):  # in some containers, seeking lands a keyframe late
            self._ahead = _numbered(self._stream.decoded_from(self._times[keyframe]), self._times, keyframe)
            if self._advance(index):
                return
        self._stream = VideoStream(self._source)
        self._ahead = enumerate(self._stream.decoded())
        if not self._advance(index):
            raise FreesamError(f"{self._stream.name}: the video has changed since it was opened")

    def _advance(self, index: int) -> bool:
        self._next = -1
        for found, frame in self._ahead:
            if found > index:
                break
            self._cache[found] = frame
            self._cache.move_to_end(found)
            if len(self._cache) > self._room:
                self._cache.popitem(last=False)
            if found == index:
                self._next = index + 1
                return True
        return False


def _numbered(
    frames: Iterator["VideoFrame"], times: list[int], keyframe: int
) -> Iterator[tuple[int, "VideoFrame"]]:
    """The frames from `keyframe` on, with their indices. Earlier ones may lack what they refer to."""
    for frame in frames:
        index = bisect_left(times, frame.pts or 0)
        if times[index : index + 1] != [frame.pts]:
            return
        if index >= keyframe:
            yield index, frame
