"""Reading a video file or a folder of frames as upright 8-bit RGB."""

import os
from collections.abc import Generator, Iterator
from pathlib import Path

import numpy as np

from freesam.errors import FreesamError
from freesam.io.video.folders import FrameFolder
from freesam.io.video.frame import Frame
from freesam.io.video.seeking import SeekableVideo
from freesam.io.video.stream import VideoStream


def read_video(source: str | os.PathLike[str]) -> Iterator[np.ndarray]:
    """Each frame of a video file, or of a folder of images, as an upright H x W x 3 uint8 RGB array.

    A source that cannot be opened raises FreesamError at once. One that is damaged or cut off yields the
    frames before the damage, and then raises it.
    """
    return (frame.pixels for frame in open_video(_path(source))[0])


def open_video(path: Path, ahead: int = 0) -> tuple[Generator[Frame, None, None], int | None]:
    """The frames with their times, and how many there should be, if the file says so.

    ahead: let another thread decode this many frames of a file, while the reader's converts them to RGB.
    """
    if os.path.isdir(path):
        folder = FrameFolder(path)
        return folder.frames(), len(folder)
    video = VideoStream(path)
    return video.frames(ahead), video.stated_length


class Frames:
    """The frames of `read_video` in any order, from any thread, in bounded memory.

    source: a video file, a folder of frames, or a video file's bytes. A video is decoded once to count its
    frames. If it is damaged, this holds the frames before the damage, and warns.
    """

    def __init__(self, source: str | os.PathLike[str] | bytes) -> None:
        source = source if isinstance(source, bytes) else _path(source)
        self._video: FrameFolder | SeekableVideo
        if isinstance(source, Path) and os.path.isdir(source):
            self._video = FrameFolder(source)
        else:
            self._video = SeekableVideo(source)
        self.size: tuple[int, int] = self._video.size  # height and width

    def __len__(self) -> int:
        return len(self._video)

    def __getitem__(self, index: int) -> np.ndarray:
        """A new H x W x 3 uint8 array."""
        if not -len(self) <= index < len(self):
            raise IndexError(f"no frame {index}: the video has {len(self)}")
        return self._video.read(int(index) % len(self))


def _path(source: object) -> Path:
    if not isinstance(source, str | os.PathLike):
        raise FreesamError(f"a video must be the path of a file or a folder, not {type(source).__name__}")
    if isinstance(source, str) and "://" in source and not os.path.exists(source):
        raise FreesamError(f"{source}: only local files are read: download the video first")
    return Path(source)
