"""Reading a TIFF page, with its channels, its no-data and its mask."""

import os
from typing import BinaryIO

import numpy as np
from PIL import ExifTags
from PIL import TiffImagePlugin as Tiff

from freesam.errors import FreesamError, first_line
from freesam.io.images import channels, gdal
from freesam.io.images.raster import Raster
from freesam.io.images.request import EXTRA, Request
from freesam.io.images.samples import Samples, either, upright
from freesam.io.images.tiff_decoding import by_tifffile, check, decode, samples_of
from freesam.io.images.tiff_pages import Page, description_of, pages, tags_of, values

SUFFIXES = (".tif", ".tiff", ".btf", ".tf2", ".tf8", ".gtif", ".gtiff", ".ptif", ".qptiff", ".svs", ".lsm")


def accepts(head: bytes) -> bool:
    return head[:4] in (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


def count(file: BinaryIO, request: Request) -> int:
    return _page(file, request._replace(page=0))[1]


def decoded_bytes(file: BinaryIO, request: Request) -> int:
    planes, _ = _page(file, request)
    tags = tags_of(file, planes[0])
    bands = tags.get(Tiff.SAMPLESPERPIXEL, 1) * min(len(planes), 3)
    pixel_bytes = max(3, bands * -(-values(tags, Tiff.BITSPERSAMPLE, 1)[0] // 8))
    return int(tags[Tiff.IMAGEWIDTH] * tags[Tiff.IMAGELENGTH] * pixel_bytes)


def read(file: BinaryIO, request: Request) -> Raster:
    planes, total = _page(file, request)
    if len(planes) > 1:
        return _joined(file, planes, request)._replace(pages=total)
    page, tags = planes[0], tags_of(file, planes[0])
    raster = decode(file, page, tags, request._replace(no_data=request.no_data or gdal.tagged_no_data(tags)))
    raster = raster._replace(pages=total, orientation=tags.get(ExifTags.Base.Orientation))
    if len(colour := gdal.no_data_colour(tags)) == tags.get(Tiff.SAMPLESPERPIXEL, 1):
        matching = Samples(raster.samples[..., : len(colour)], colour).empty_pixels()
        raster = raster._replace(masked=either(raster.masked, matching))
    return raster if page.mask is None else _with_mask(raster, file, page.mask, request)


def with_mask_beside(raster: Raster, path: str | os.PathLike[str], request: Request) -> Raster:
    """Applies the .msk file, a TIFF, in which GDAL may keep the mask of an image of any format."""
    if request.page or (sidecar := gdal.beside(path, ".msk")) is None:
        return raster
    try:
        with open(sidecar, "rb") as file:
            return _with_mask(raster, file, pages(file)[0], request)
    except Exception as error:  # as for an image
        raise FreesamError(f"cannot use its mask {os.path.basename(sidecar)}: {first_line(error)}") from error


def _page(file: BinaryIO, request: Request) -> tuple[list[Page], int]:
    """The page asked for, or its channels if bands are chosen from those, and how many there are like it."""
    found = pages(file)
    if request.bands is None or tags_of(file, found[0]).get(Tiff.SAMPLESPERPIXEL, 1) > 1:
        request.check_page(len(found))
        return [found[request.page]], len(found)
    groups = channels.joined(found, description_of(file))
    request.check_page(len(groups))
    return groups[request.page], len(groups)


def _joined(file: BinaryIO, planes: list[Page], request: Request) -> Raster:
    assert request.bands is not None
    request.check_bands(len(planes))
    decoded = []
    for band in request.bands:
        tags = tags_of(file, planes[band - 1])
        check(file, tags, request)
        decoded.append(samples_of(file, planes[band - 1], tags))
    return Raster(np.concatenate(decoded, axis=2), bands_are_chosen=True)


def _with_mask(raster: Raster, file: BinaryIO, mask: Page, request: Request) -> Raster:
    tags = tags_of(file, mask)
    check(file, tags, request)
    try:
        valid = by_tifffile(file, mask, tags)
    except ImportError:
        return raster._replace(
            warnings=(*raster.warnings, f"its no-data mask is ignored: that needs {EXTRA}")
        )
    if ExifTags.Base.Orientation not in tags:
        valid = upright(valid, raster.orientation)
    if valid.shape[:2] != raster.samples.shape[:2]:
        return raster._replace(
            warnings=(*raster.warnings, "its no-data mask is ignored: it has another size")
        )
    return raster.with_mask(valid.max(axis=2) == 0)
