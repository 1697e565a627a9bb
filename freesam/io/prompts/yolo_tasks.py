"""What a YOLO row's numbers are. Ultralytics writes a box, a polygon, or a box and keypoints; then perhaps a
confidence; then perhaps a track id. Nothing marks which, so all of a dataset's rows are consulted."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from freesam.errors import FreesamError
from freesam.io.prompts.values import integer
from freesam.io.prompts.yolo_dataset import Dataset, label_rows

YOLO_FORMATS = ("yolo", "yolo-segment", "yolo-pose", "yolo-track")

_MOST_KEYPOINTS = 200  # whole-body skeletons have 133


class Task(NamedTuple):
    tracks: bool = False  # whether a whole number that ends a row is a track id
    pose: bool = False
    length: int | None = None  # of a box with its keypoints, if that is known

    def split(self, values: list[float]) -> tuple[list[float], float | None, int | None]:
        """The box or polygon, the confidence and the track id."""
        has_track = self.tracks and len(values) > 4 and values[-1] >= 1 and values[-1].is_integer()
        if not self.pose or len(values) < 6:
            end = (len(values) - has_track) // 2 * 2
            shape, rest = values[:end], values[end:]
        elif self.length is None:
            shape, rest = values[:4], []
        elif 0 <= len(values) - self.length <= 2:
            shape, rest = values[:4], values[self.length :]
        else:
            raise FreesamError(f"it has {len(values)} values, but a box with its keypoints has {self.length}")
        track = integer(rest.pop(), "the track id") if len(rest) == 2 or (rest and has_track) else None
        return shape, rest[0] if rest else None, track


def find_task(dataset: Dataset, format: str) -> Task:
    tracks, length = format == "yolo-track", None if format == "yolo-segment" else _stated_length(dataset)
    counts, examples = Counter[str](), dict[str, str]()
    for origin, cells, values in _long_rows(dataset):
        if format != "yolo-segment" and 2 in _flags(values)[:-1]:
            length = length or 4 + 3 * len(_flags(values))
        if values[-1] >= 2 and values[-1].is_integer() and max(values[:4]) < 2:
            tracks = tracks or length is None or len(values) > length
        if format in ("yolo", "yolo-track") and length is None:
            for reading in _readings(cells, values):
                counts[reading] += 1
                examples[reading] = min(origin, examples.get(reading, origin))
    if length is not None or format == "yolo-pose":
        return Task(tracks, pose=True, length=length)
    if 2 * counts["keypoints"] > counts["long"]:
        choice = "give --prompts-format yolo-pose or yolo-segment, or kpt_shape in data.yaml"
        raise FreesamError(f"{examples['keypoints']} may be a box with keypoints, or a polygon: {choice}")
    if not tracks and 0 < counts["track 1"] == counts["even"]:
        readings = "may end in a confidence and the track id 1, or in a polygon's last corner"
        raise FreesamError(
            f"{examples['track 1']} {readings}: give --prompts-format yolo-track or yolo-segment"
        )
    return Task(tracks)


def _stated_length(dataset: Dataset) -> int | None:
    match dataset.settings.get("kpt_shape"):
        case [keypoints, dimensions]:
            return 4 + integer(keypoints, "kpt_shape") * integer(dimensions, "kpt_shape")
    return None


def _long_rows(dataset: Dataset) -> Iterator[tuple[str, list[str], list[float]]]:
    """Those with more than a box. What is wrong with a file or a row is reported when it is read."""
    for file in dataset.files():
        with suppress(FreesamError):
            for origin, cells in label_rows(file):
                with suppress(ValueError):
                    if len(cells) > 5:
                        yield origin, cells, [float(cell.replace(",", ".")) for cell in cells[1:]]


def _flags(values: list[float]) -> list[float]:
    """Every keypoint's visibility, if the row could be a label with such flags."""
    flags = values[6::3]
    return flags if set(flags) <= {0, 1, 2} else []


def _readings(cells: list[str], values: list[float]) -> Iterator[str]:
    if len(values) >= 6 and len(values) % 2 == 0:
        yield "even"
        # A polygon that touches the bottom edge usually does so at two corners.
        if cells[-1] == "1" and values[-2] > 0 and (len(values) == 6 or 1 not in values[1:-1:2]):
            yield "track 1"
    if len(values) > 6:
        yield "long"
        if _may_be_keypoints(values):
            yield "keypoints"


def _may_be_keypoints(values: list[float]) -> bool:
    """A model's keypoints have confidences in place of flags, or nothing. Most lie in their box, and as a
    polygon they would cross themselves, which an outline does not."""
    cx, cy, w, h = values[:4]
    if len(values) > 6 + 3 * _MOST_KEYPOINTS or max(abs(cx - 0.5) + w / 2, abs(cy - 0.5) + h / 2) > 0.55:
        return False
    for step in (3, 2):
        points = [(x, y) for x, y in zip(values[4::step], values[5::step], strict=False) if x or y]
        inside = sum(abs(x - cx) <= 0.6 * w and abs(y - cy) <= 0.6 * h for x, y in points)
        if inside >= 0.7 * len(points) and (_flags(values) or _crosses_itself(values)):
            return True
    return False


def _crosses_itself(values: list[float]) -> bool:
    corners = np.array(values[: len(values) // 2 * 2]).view(complex)
    edges = np.roll(corners, -1) - corners
    with np.errstate(all="ignore"):
        sides = ((corners - corners[:, None]) * edges[:, None].conj()).imag  # of each edge, for each corner
        straddles = sides * np.roll(sides, -1, axis=1) < -1e-18
    return bool((straddles & straddles.T).any())
