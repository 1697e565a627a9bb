"""Which of a prompt file's features on the Earth lie in an image, and where in its pixels."""

import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np

from freesam.errors import FreesamError
from freesam.io.georeference import Georeference, georeference_of, require_extra
from freesam.io.prompts.entries import Feature, Row
from freesam.jobs.inputs.index import Index
from freesam.masks.records import Prompt


class Features:
    def __init__(self, index: Index) -> None:
        self._index, self._systems = index, set[str]()

    def __bool__(self) -> bool:
        return bool(self._systems)

    def add(self, feature: Feature) -> None:
        if not self._systems:
            require_extra()
        self._systems.add(feature.crs)
        xs, ys = zip(*feature.points, strict=True)
        values = feature.crs, min(xs), min(ys), max(xs), max(ys), pickle.dumps(feature)
        self._index.run("INSERT INTO features VALUES (NULL, 0, ?, ?, ?, ?, ?, ?)", *values)

    def rows_in(self, path: Path) -> list[Row]:
        place, near, rows = georeference_of(path), [], []
        query = """SELECT id, feature FROM features
            WHERE crs = ? AND east >= ? AND north >= ? AND west <= ? AND south <= ?"""
        for crs in self._systems:
            near += self._index.all(query, crs, *place.bounds(crs))
        for number, feature in sorted(near):
            if prompt := _in_pixels(pickle.loads(feature), place):
                self._index.run("UPDATE features SET is_used = 1 WHERE id = ?", number)
                rows.append(Row("", prompt, joins=prompt.id is not None))
        return rows

    def note_unused(self, name: str) -> None:
        """A layer often covers more ground than the images, but one that misses them all is a mistake."""
        query = "SELECT count(*), feature, min(id) FROM features WHERE NOT is_used"
        ((count, first, _),) = self._index.all(query)
        if count:
            which = pickle.loads(first).prompt.origin + f" and {count - 1} more" * (count > 1)
            is_all = not self._index.all("SELECT 1 FROM features WHERE is_used LIMIT 1")
            self._index.note(f"{name}: left out for lying in no image: {which}", problem=is_all)


def _in_pixels(feature: Feature, place: Georeference) -> Prompt | None:
    """None if it is outside the image."""
    prompt, (height, width) = feature.prompt, place.size
    try:
        pixels = place.to_pixels(feature.points, feature.crs).round(2)  # a pixel's corner comes back exactly
    except FreesamError:  # the image's projection does not reach that far
        return None
    if prompt.box is None:
        pairs = zip(pixels.tolist(), prompt.points, strict=True)
        points = tuple((x, y, label) for (x, y), (*_, label) in pairs if 0 <= x < width and 0 <= y < height)
        return replace(prompt, points=points) if points else None
    x0, y0, x1, y1 = np.concatenate([pixels.min(0), pixels.max(0)]).tolist()
    return replace(prompt, box=(x0, y0, x1, y1)) if x1 > 0 and y1 > 0 and x0 < width and y0 < height else None
