"""A dataset that Ultralytics trains on: its images, its polygons and its data.yaml."""

import io
import os
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import yaml  # type: ignore[import-untyped]
from PIL import Image

from freesam.io.images import jpeg, png
from freesam.masks.outlines import simplified, through_pixels
from freesam.masks.polygons import join, to_rings

DATA = "data.yaml"
_STARTS = {".jpg": jpeg.START, ".jpeg": jpeg.START, ".png": png.SIGNATURE, ".bmp": b"BM", ".webp": b"RIFF"}
_LOSSY = (".jpg", ".jpeg", ".jfif", ".mpo", ".heic", ".heif")
# Just short of a pixel's centre, so that it is that pixel whether a reader truncates or rounds.
_CENTRE = 0.45
_DOT = np.array([[0, 0], [-0.25, 0], [0, -0.25]])


def training_polygon(runs: np.ndarray, height: int, tolerance: float) -> np.ndarray:
    """One polygon through the mask's outermost pixels, since trainers fill a polygon's edge too."""
    rings = [through_pixels(ring) for piece in to_rings(runs, height) for ring in piece]
    polygon = join([simplified(ring, tolerance) for ring in rings] if tolerance else rings) + _CENTRE
    is_flat = len(polygon) < 3 or not np.ptp(polygon, axis=0).all()
    return (polygon[:, None] + _DOT).reshape(-1, 2) if is_flat else polygon


def is_linkable(path: Path) -> bool:
    """Whether every trainer reads this kind of file. Windows keeps symbolic links for administrators."""
    start = _STARTS.get(path.suffix.lower())
    if start is None or os.name == "nt":
        return False
    with path.open("rb") as file:
        is_as_named = file.read(len(start)) == start
        file.seek(-2, os.SEEK_END)
        # Ultralytics would write over a JPEG that ends otherwise.
        return is_as_named and (start != jpeg.START or file.read() == jpeg.END)


def image_copy(pixels: np.ndarray, source: Path) -> tuple[str, bytes]:
    """The suffix and bytes of a file of the pixels that the model saw."""
    file, is_lossy = io.BytesIO(), source.suffix.lower() in _LOSSY
    options: dict[str, Any] = {"quality": 95} if is_lossy else {"compress_level": 1}
    Image.fromarray(pixels).save(file, "JPEG" if is_lossy else "PNG", **options)
    return ".jpg" if is_lossy else ".png", file.getvalue()


def data_yaml(categories: Iterable[Mapping[str, Any]], splits: Collection[str]) -> str:
    """Without `path`, which is then the file's own folder. Training needs both `train` and `val`."""
    folders = {split: f"images/{split}" for split in ("train", "val", "test") if split in splits}
    needed = dict.fromkeys(("train", "val"), next(iter(folders.values()), ""))
    names = {category["id"]: category["name"] for category in categories}
    return yaml.safe_dump(needed | folders | {"names": names}, sort_keys=False, allow_unicode=True)
