"""All of an image's masks in one 16-bit image, as a PNG, or as a TIFF placed and scaled as its source is."""

import io
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from freesam.errors import FreesamError, first_line
from freesam.io.images.pixel_size import pixel_size_options
from freesam.io.images.tiff_pages import pages
from freesam.masks.records import Mask
from freesam.masks.rle import to_patch

_MOST_LABELS = 65_535
# ModelPixelScale, ModelTiepoint, ModelTransformation, GeoKeyDirectory, GeoDoubleParams, GeoAsciiParams, RPC
_GEO_TAGS = (33550, 33922, 34264, 34735, 34736, 34737, 50844)
_ORIENTATION = 274


def paint(masks: Sequence[Mask], size: tuple[int, int]) -> tuple[np.ndarray, list[int]]:
    """H x W uint16 with mask i as i + 1 and smaller masks on top, and the masks that do not show in it."""
    if len(masks) > _MOST_LABELS:
        problem = f"a label image holds {_MOST_LABELS:,} masks, not {len(masks):,}"
        raise FreesamError(f"{problem}: use --format coco")
    labels, unseen = np.zeros(size, np.uint16), []
    for index in sorted(range(len(masks)), key=lambda i: masks[i].area):
        box, patch = to_patch(masks[index].runs, size[0])
        patch &= labels[box] == 0
        np.copyto(labels[box], np.uint16(index + 1), where=patch)
        if not patch.any():
            unseen.append(index)
    return labels, sorted(unseen)


def labels_png(labels: np.ndarray) -> bytes:
    file = io.BytesIO()
    Image.fromarray(labels).save(file, "PNG", compress_level=1, compress_type=zlib.Z_RLE)
    return file.getvalue()


def labels_tiff(labels: np.ndarray, source: Path, page: int) -> tuple[bytes, str | None]:
    """The file's bytes, and the reason if the source's georeferencing could not be copied."""
    try:
        import tifffile
    except ImportError:
        raise FreesamError("a TIFF's label image needs tifffile: pip install 'freesam[tiff]'") from None

    tags, lost, pixel_size = [], None, {}
    try:
        with tifffile.TiffFile(source) as tiff, source.open("rb") as stored:
            place = pages(stored)[page]
            found, pixel_size = (
                tiff.pages[place.directory].aspage().tags,
                pixel_size_options(stored, place, labels.shape),
            )
            for tag in (found[code] for code in _GEO_TAGS if code in found):
                if tag.dtype == tifffile.DATATYPE.ASCII:
                    # As stored: the keys point into this text, which tifffile would strip and decode.
                    tiff.filehandle.seek(tag.valueoffset)
                    tags.append((tag.code, tag.dtype, tag.count, tiff.filehandle.read(tag.count), True))
                else:
                    tags.append((tag.code, tag.dtype, tag.count, tag.value, True))
            if tags and found.valueof(_ORIENTATION, 1) in range(2, 9):
                tags, lost = [], "the image was turned upright"
    except (OSError, ValueError, IndexError, tifffile.TiffFileError) as error:
        tags, lost = [], first_line(error)
    file = io.BytesIO()
    tifffile.imwrite(
        file,
        labels,
        photometric="minisblack",
        compression="zlib",
        compressionargs={"level": 1},
        metadata=None,
        software=False,
        extratags=tags,
        **pixel_size,
    )
    return file.getvalue(), lost
