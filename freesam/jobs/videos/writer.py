"""Writing one video's results to a staging folder, on other threads than the tracker's."""

import hashlib
import os
from collections import deque
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from freesam.io.outputs.coco import ANNOTATIONS
from freesam.io.outputs.coco_video import CocoVideo, coco_objects
from freesam.io.outputs.davis import davis_png
from freesam.io.outputs.yolo import class_lines, yolo_line
from freesam.io.video.frame import Frame
from freesam.jobs.records import checksum_of
from freesam.jobs.videos.prompts import Objects
from freesam.jobs.work import Settings, Staged
from freesam.masks.rle import from_mask

if TYPE_CHECKING:
    from av import VideoFrame

OVERLAY, _CLASSES = "overlay.mp4", "classes.txt"
_THREADS = min(3, os.cpu_count() or 1)


def first_files(settings: Settings) -> list[str]:
    """Files that every video's folder gets."""
    first = {"davis": "00000.png", "yolo": "00000.txt", "coco": ANNOTATIONS}[settings.format]
    return [first, OVERLAY] if settings.overlay else [first]


class _Rendered(NamedTuple):
    file: Staged | None
    annotations: list[str]
    picture: "VideoFrame | None"


class Writer:
    """Several threads render frames. One more appends them, in order, to the COCO file and the overlay."""

    def __init__(
        self, stack: ExitStack, folder: Path, settings: Settings, objects: Objects, first: Frame, window: int
    ) -> None:
        """stack: closes its threads and files. window: the most frames that may wait to be written."""
        self._folder, self._format, self._objects, self._window = folder, settings.format, objects, window
        self._size = first.pixels.shape[0], first.pixels.shape[1]
        self._coco, self._overlay = None, None
        if settings.format == "coco":
            coco = CocoVideo(folder / ANNOTATIONS, objects.names, self._size)
            self._coco = stack.enter_context(closing(coco))
        if settings.overlay:
            from freesam.io.outputs.overlay_video import OverlayVideo

            self._overlay = stack.enter_context(closing(OverlayVideo(folder / OVERLAY, first)))
        self._renderers, self._appender = (ThreadPoolExecutor(n, "freesam-job") for n in (_THREADS, 1))
        for threads in self._appender, self._renderers:
            stack.callback(threads.shutdown, cancel_futures=True)
        self._waiting: deque[Future[None]] = deque()
        self.count = 0
        self.files: list[Staged] = []

    def add(self, frame: Frame, masks: Mapping[int, np.ndarray]) -> None:
        stem = f"{self.count:05d}"
        rendered = self._renderers.submit(self._render, stem, frame, masks)
        self._waiting.append(self._appender.submit(self._append, frame.file_name or f"{stem}.jpg", rendered))
        self.count += 1
        if len(self._waiting) > self._window:
            self._waiting.popleft().result()

    def finish(self) -> None:
        """Wait for the frames, and complete `files`."""
        while self._waiting:
            self._waiting.popleft().result()
        if self._format == "yolo":
            categories = [{"id": number, "name": name} for number, name in self._objects.names.items()]
            if lines := class_lines(categories):
                self.files.append(self._stage(_CLASSES, "".join(lines).encode()))
        for name, whole in (ANNOTATIONS, self._coco), (OVERLAY, self._overlay):
            if whole is not None:
                whole.finish()
                whole.close()
                path = self._folder / name
                self.files.append(Staged(str(path), path.stat().st_size, checksum_of(path)))

    def _render(self, stem: str, frame: Frame, masks: Mapping[int, np.ndarray]) -> _Rendered:
        picture = self._overlay.paint(frame, masks) if self._overlay else None
        if self._format == "davis":
            return _Rendered(self._stage(f"{stem}.png", davis_png(masks, self._size)), [], picture)
        visible = {number: from_mask(masks[number]) for number in sorted(masks) if masks[number].any()}
        categories = self._objects.categories
        if self._format == "coco":
            return _Rendered(None, coco_objects(visible, categories, self._size), picture)
        lines = [yolo_line(categories[number], runs, self._size) for number, runs in visible.items()]
        return _Rendered(self._stage(f"{stem}.txt", "".join(lines).encode()), [], picture)

    def _append(self, file_name: str, rendered: Future[_Rendered]) -> None:
        file, annotations, picture = rendered.result()
        if file is not None:
            self.files.append(file)
        if self._coco is not None:
            self._coco.add(file_name, annotations)
        if self._overlay is not None and picture is not None:
            self._overlay.add(picture)

    def _stage(self, name: str, content: bytes) -> Staged:
        with open(path := os.path.join(self._folder, name), "wb") as file:
            file.write(content)
        return Staged(path, len(content), hashlib.sha256(content).hexdigest())
