"""A folder of images as a video."""

import os
import re
from collections.abc import Generator
from functools import cached_property
from pathlib import Path

import numpy as np

from freesam.errors import FreesamError, first_line
from freesam.io.files import is_image_name, no_images
from freesam.io.images import read_image
from freesam.io.video.frame import DEFAULT_DURATION, Frame


def natural_key(name: str) -> tuple[list[int | str], str]:
    """Sorts 2.jpg before 10.jpg, and a.jpg before a1.jpg."""
    parts = re.split("([0-9]+)", os.path.splitext(name)[0].casefold())
    return [int(part) if place % 2 else part for place, part in enumerate(parts)], name


def is_frame_name(name: str) -> bool:
    """Also in a format that freesam does not read: leaving such a frame out would renumber the others."""
    return is_image_name(name) and not name.startswith(".")


def frame_names(folder: Path) -> list[str]:
    with os.scandir(folder) as entries:
        names = [entry.name for entry in entries if is_frame_name(entry.name) and not entry.is_dir()]
    return sorted(names, key=natural_key)


class FrameFolder:
    def __init__(self, folder: Path) -> None:
        try:
            self._folder, self._names = folder, frame_names(folder)
        except OSError as error:
            raise FreesamError(f"cannot read {folder}: {first_line(error)}") from error
        if not self._names:
            raise no_images(folder, ())

    def __len__(self) -> int:
        return len(self._names)

    @cached_property
    def size(self) -> tuple[int, int]:
        height, width, _ = read_image(self._folder / self._names[0]).shape
        return height, width

    def read(self, index: int) -> np.ndarray:
        path = self._folder / self._names[index]
        pixels = read_image(path)
        if pixels.shape[:2] != self.size:
            found, first = (f"{width} x {height}" for height, width in (pixels.shape[:2], self.size))
            raise FreesamError(f"{path}: the frame is {found}, but {self._names[0]} is {first}")
        return pixels

    def frames(self) -> Generator[Frame, None, None]:
        for index, name in enumerate(self._names):
            yield Frame(self.read(index), index * DEFAULT_DURATION, DEFAULT_DURATION, file_name=name)
