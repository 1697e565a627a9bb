"""An uploaded image, and the store that keeps the most recently used ones."""

import logging
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from cachetools import LRUCache

from freesam.errors import FreesamError
from freesam.io.images import read_picture
from freesam.models.segmenter import Embedding
from freesam.server import limits

_log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class StoredImage:
    """The file is kept in place of its pixels, which are larger and seldom needed again."""

    id: str  # the file's SHA-256
    file: bytearray
    embedding: Embedding
    encoder_ms: float

    @property
    def size(self) -> tuple[int, int]:
        """Height and width."""
        return self.embedding.frame.size

    @property
    def nbytes(self) -> int:
        return len(self.file) + sum(level.nbytes for level in self.embedding.levels)


class ImageStore:
    """At most `limit` bytes of images, by id. Only the event loop uses it."""

    def __init__(self, limit: int) -> None:
        self._images: LRUCache[str, StoredImage] = LRUCache(limit, lambda image: image.nbytes)

    def __contains__(self, id: object) -> bool:
        return id in self._images

    def __getitem__(self, id: str) -> StoredImage:
        if id not in self._images:
            raise limits.Refusal(404, "the server does not have this image, or no longer: upload it again")
        return self._images[id]

    def add(self, image: StoredImage) -> None:
        if image.nbytes > self._images.maxsize:
            needed, limit = (f"{size / limits.MIB:.3g} MiB" for size in (image.nbytes, self._images.maxsize))
            raise limits.Refusal(413, f"the file and its embedding take {needed}, and the store has {limit}")
        self._images[image.id] = image


def decode_file(file: bytearray) -> np.ndarray:
    """The pixels that `read_image` gives. The messages name no path: the client knows the file's name."""
    with tempfile.TemporaryDirectory(prefix="freesam-upload-") as folder:
        path = Path(folder, "upload")
        path.write_bytes(file)
        try:
            picture = read_picture(path, max_pixels=limits.MAX_PIXELS)
        except FreesamError as error:
            message = str(error).removeprefix(f"{path}: ").replace(str(path), "the file")
            cause, too_large, _ = message.partition("; --max-pixels")
            raise limits.Refusal(413 if too_large else 400, cause) from error
    for warning in picture.warnings:
        _log.warning(warning.replace(str(path), "an uploaded image"))
    return picture.pixels
