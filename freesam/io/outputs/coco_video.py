"""A video's COCO file, in which each frame is an image. It is written as the frames come."""

import json
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from freesam.masks import spans
from freesam.masks.rle import to_strings

_dumps = json.JSONEncoder(separators=(",", ":")).encode


def coco_objects(
    objects: Mapping[int, np.ndarray], categories: Mapping[int, int], size: tuple[int, int]
) -> list[str]:
    """One frame's annotations, still without their ids. objects: run lengths by id, none of them empty."""
    lines = []
    for (number, runs), counts in zip(objects.items(), to_strings(list(objects.values())), strict=True):
        x, y, width, height = spans.bbox(spans.from_runs(runs, size[0]))
        annotation = {
            "category_id": categories[number],
            "track_id": number,
            "bbox": [x, y, width + 1, height + 1],
            "area": int(runs[1::2].sum()),
            "iscrowd": 0,
            "segmentation": {"size": size, "counts": counts},
        }
        lines.append(_dumps(annotation))
    return lines


class CocoVideo:
    def __init__(self, path: Path, names: Mapping[int, str], size: tuple[int, int]) -> None:
        """names: the categories', by id."""
        self._file = path.open("wb")
        self._annotations = tempfile.TemporaryFile(dir=path.parent)  # noqa: SIM115
        self._size, self._frames, self._objects = size, 0, 0
        categories = [{"id": number, "name": name} for number, name in sorted(names.items())]
        front = _dumps({"info": {}, "licenses": [], "categories": categories})
        self._file.write(f'{front[:-1]},\n"images":['.encode())

    def add(self, file_name: str, lines: list[str]) -> None:
        """The next frame, with what `coco_objects` made of it."""
        (height, width), index = self._size, self._frames
        image = {"id": index + 1, "file_name": file_name, "frame_id": index, "width": width, "height": height}
        self._file.write(f"{',' * bool(index)}\n{_dumps(image)}".encode())
        self._frames += 1
        for line in lines:
            ids = _dumps({"id": self._objects + 1, "image_id": index + 1})
            self._annotations.write(f"{',' * bool(self._objects)}\n{ids[:-1]},{line[1:]}".encode())
            self._objects += 1

    def finish(self) -> None:
        self._file.write(b'\n],\n"annotations":[')
        self._annotations.seek(0)
        shutil.copyfileobj(self._annotations, self._file)
        self._file.write(b"\n]}\n")

    def close(self) -> None:
        self._annotations.close()
        self._file.close()
