"""Decoding one directory of a TIFF: ordinary images with Pillow, and the others with tifffile."""

import os
from contextlib import suppress
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image
from PIL import TiffImagePlugin as Tiff

from freesam.errors import FreesamError, first_line
from freesam.io.images import pillow
from freesam.io.images.quiet import quiet_libtiff
from freesam.io.images.raster import Raster
from freesam.io.images.request import EXTRA, Request
from freesam.io.images.samples import upright
from freesam.io.images.tiff_pages import Page, values

Tags = Tiff.ImageFileDirectory_v2
WHITE_IS_ZERO, GREY, RGB, PALETTE, CMYK, YCBCR = 0, 1, 2, 3, 5, 6  # PhotometricInterpretation
PREMULTIPLIED, ALPHA = 1, 2  # ExtraSamples
UNSIGNED, SIGNED = 1, 2  # SampleFormat
JPEG = (6, 7)  # Compression
COMMON = (1, 2, 3, 4, 5, 6, 7, 8, 32773, 32946)  # the compressions that every build of Pillow decodes


def decode(file: BinaryIO, page: Page, tags: Tags, request: Request) -> Raster:
    check(file, tags, request)
    if _is_ordinary(tags) and not page.plane and not _is_sparse(tags):
        try:
            with quiet_libtiff():
                image = _open(file, page, tags)
                image.load()
        except (SyntaxError, KeyError, ValueError, OSError) as error:
            # Pillow has no mode or no codec for some of these, which tifffile may have.
            if tags.get(Tiff.COMPRESSION, 1) in COMMON and isinstance(error, OSError):
                raise FreesamError("the TIFF is truncated or damaged") from error
        else:
            no_data = tuple(value * _widening(tags) for value in request.no_data)
            if tags.get(Tiff.PHOTOMETRIC_INTERPRETATION) == WHITE_IS_ZERO:  # which Pillow has inverted
                no_data = tuple(255 - value for value in no_data)
            raster = pillow.raster_of(image, request._replace(no_data=no_data))
            return raster._replace(aerial=PREMULTIPLIED not in values(tags, Tiff.EXTRASAMPLES))
    return _raster(samples_of(file, page, tags, request.no_data), tags, request)


def samples_of(file: BinaryIO, page: Page, tags: Tags, no_data: tuple[float, ...] = ()) -> np.ndarray:
    """Upright H x W x bands. The blocks that a sparse file leaves out are `no_data`, or else 0."""
    try:
        return by_tifffile(file, page, tags, no_data)
    except ImportError:
        return _by_pillow(file, page, tags)


def check(file: BinaryIO, tags: Tags, request: Request) -> None:
    starts = _starts(tags)
    if not (starts and Tiff.IMAGEWIDTH in tags and Tiff.IMAGELENGTH in tags):
        raise FreesamError("the TIFF is truncated or damaged")
    request.check_size(tags[Tiff.IMAGEWIDTH], tags[Tiff.IMAGELENGTH])
    # Some writers overstate an uncompressed strip; the decoder notices if one is really short.
    if tags.get(Tiff.COMPRESSION, 1) != 1:
        sizes = values(tags, Tiff.TILEBYTECOUNTS) or values(tags, Tiff.STRIPBYTECOUNTS)
        starts = tuple(map(sum, zip(starts, sizes, strict=False)))
    if max(starts, default=0) > os.fstat(file.fileno()).st_size:
        raise FreesamError("the TIFF is truncated")


def _starts(tags: Tags) -> tuple[int, ...]:
    return values(tags, Tiff.TILEOFFSETS) or values(tags, Tiff.STRIPOFFSETS)


def _is_sparse(tags: Tags) -> bool:
    return 0 in _starts(tags)


def _widening(tags: Tags) -> int:
    """The factor that takes samples of fewer than 8 bits to 8."""
    bits = values(tags, Tiff.BITSPERSAMPLE, 1)[0]
    return 1 if bits >= 8 or tags.get(Tiff.PHOTOMETRIC_INTERPRETATION) == PALETTE else 255 // (2**bits - 1)


def _is_ordinary(tags: Tags) -> bool:
    """At most 8 bits, and no band beyond the colours and an interleaved alpha."""
    if max(values(tags, Tiff.BITSPERSAMPLE, 1)) > 8 or values(tags, Tiff.SAMPLEFORMAT, 1)[0] != UNSIGNED:
        return False
    colours = {WHITE_IS_ZERO: 1, GREY: 1, RGB: 3}.get(tags.get(Tiff.PHOTOMETRIC_INTERPRETATION, GREY))
    if colours is None:
        return True
    alpha = _alpha(tags) is not None and tags.get(Tiff.PLANAR_CONFIGURATION, 1) == 1
    return bool(tags.get(Tiff.SAMPLESPERPIXEL, 1) == colours + alpha)


def _alpha(tags: Tags) -> int | None:
    """The index of the band that is marked as opacity."""
    extra, bands = values(tags, Tiff.EXTRASAMPLES), tags.get(Tiff.SAMPLESPERPIXEL, 1)
    if not extra and bands == 4 and tags.get(Tiff.PHOTOMETRIC_INTERPRETATION) == RGB:
        return 3
    marked = (bands - len(extra) + i for i, kind in enumerate(extra) if kind in (PREMULTIPLIED, ALPHA))
    return next(marked, None) or None


def _open(file: BinaryIO, page: Page, tags: Tags) -> Image.Image:
    """Skips `Image.open` and allocates the memory here, to avoid Pillow's own pixel limit."""
    file.seek(0)
    image = Tiff.TiffImageFile(file)
    image.seek(page.directory)
    image.im = Image.new(image.mode, (tags[Tiff.IMAGEWIDTH], tags[Tiff.IMAGELENGTH]), None).im
    return image


def by_tifffile(file: BinaryIO, page: Page, tags: Tags, no_data: tuple[float, ...] = ()) -> np.ndarray:
    """`samples_of`, or ImportError if tifffile or the codec is missing."""
    import tifffile

    file.seek(0)
    with tifffile.TiffFile(file) as tiff:
        stored = tiff.pages[page.directory].aspage()
        planes, depth, height, width, bands = stored.shaped
        if depth != 1:
            raise FreesamError("a TIFF volume (ImageDepth) cannot be read; save it as a stack of pages")
        with np.errstate(all="ignore"):
            stored.nodata = np.array(no_data[:1] or [0]).astype(stored.dtype)[0]
        try:
            if not any(_starts(tags)):  # tifffile would read a single empty strip from the file's start
                samples = np.full(stored.shaped, stored.nodata)
            elif page.plane:
                tiff.filehandle.seek(stored.dataoffsets[0] + page.plane * stored.nbytes)
                samples = tiff.filehandle.read_array(
                    f"{tiff.byteorder}{np.dtype(stored.dtype).char}", stored.size
                )
            else:
                samples = stored.asarray()
        except (ValueError, NotImplementedError) as error:
            if "imagecodecs" in first_line(error):
                raise ImportError("imagecodecs") from error
            raise
    samples = np.moveaxis(samples.reshape(planes, height, width, bands), 0, 2).reshape(height, width, -1)
    if samples.dtype.itemsize == 1 and values(tags, Tiff.BITSPERSAMPLE, 1)[0] < 8:
        samples = samples.astype(np.uint8, copy=False)
        samples *= np.uint8(_widening(tags))
    return upright(samples, tags.get(ExifTags.Base.Orientation))


def _by_pillow(file: BinaryIO, page: Page, tags: Tags) -> np.ndarray:
    """The same without tifffile, for the layouts that Pillow decodes without losing bits."""
    bits, kind = values(tags, Tiff.BITSPERSAMPLE, 1)[0], values(tags, Tiff.SAMPLEFORMAT, 1)[0]
    bands, planar = tags.get(Tiff.SAMPLESPERPIXEL, 1), tags.get(Tiff.PLANAR_CONFIGURATION, 1) != 1
    # Pillow swaps the bytes of these once more after libtiff has.
    swapped = tags.prefix == b"MM" and tags.get(Tiff.COMPRESSION, 1) != 1 and (bits > 16 or kind != UNSIGNED)
    if not page.plane and not _is_sparse(tags):
        with suppress(SyntaxError, KeyError, ValueError), quiet_libtiff():
            image = _open(file, page, tags)
            if bands == 1 and image.mode != "P":
                samples = pillow.pixels(image)[..., None]
                if swapped and samples.itemsize == 4 and not _reads_native(file, page, tags):
                    samples = (samples.astype(np.int16) if bits == 16 else samples).byteswap()
                if bits == 8 and kind == SIGNED:
                    return samples.view(np.int8)
                return samples.view(np.uint32) if bits == 32 and kind == UNSIGNED else samples
            if bits == 8 and image.mode in ("RGB", "RGBA", "RGBX") and _alpha(tags) in (None, 3):
                return pillow.pixels(image)
            if not planar and image.mode == "CMYK":
                return pillow.pixels(image)
            if not planar and pillow.is_deep(image):
                return pillow.deep_samples(image, _open(file, page, tags))
    raise FreesamError(f"reading this kind of TIFF needs {EXTRA}")


def _reads_native(file: BinaryIO, page: Page, tags: Tags) -> bool:
    return "B" not in _open(file, page, tags).tile[0].args[0]  # type: ignore[attr-defined]


def _raster(samples: np.ndarray, tags: Tags, request: Request) -> Raster:
    space, alpha = tags.get(Tiff.PHOTOMETRIC_INTERPRETATION, GREY), _alpha(tags)
    if space == PALETTE:
        colours = (np.array(tags[Tiff.COLORMAP]).reshape(3, -1).T >> 8).astype(np.uint8)
        masked = samples[..., 0] == request.no_data[0] if request.no_data else None
        return Raster(colours[samples[..., 0]], masked=masked)
    if space == CMYK and samples.dtype.kind == "u":
        inks = (samples[..., :4] >> (8 * samples.itemsize - 8)).astype(np.uint8)
        return pillow.raster_of(Image.frombytes("CMYK", inks.shape[1::-1], inks.tobytes()), Request())
    decoded_to_rgb = space == YCBCR and tags.get(Tiff.COMPRESSION) in JPEG
    if space not in (WHITE_IS_ZERO, GREY, RGB) and samples.shape[2] > 1 and not decoded_to_rgb:
        raise FreesamError(f"cannot read {samples.dtype} samples in TIFF's colour space {space}")
    return Raster(
        samples,
        alpha,
        premultiplied=PREMULTIPLIED in values(tags, Tiff.EXTRASAMPLES),
        bits=values(tags, Tiff.BITSPERSAMPLE, 1)[0],
        white_is_zero=space == WHITE_IS_ZERO and (alpha or samples.shape[2]) == 1,
        no_data=tuple(value * _widening(tags) for value in request.no_data),
        aerial=True,
    )
