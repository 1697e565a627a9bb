"""Reading a TIFF page: ordinary images with Pillow, high-bit-depth and multi-band ones with tifffile."""

import os
from contextlib import suppress
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image
from PIL import TiffImagePlugin as Tiff

from freesam.errors import FreesamError, first_line
from freesam.io.images import pillow
from freesam.io.images.quiet import quiet_libtiff
from freesam.io.images.request import Request
from freesam.io.images.samples import to_rgb, upright
from freesam.io.images.tiff_pages import Page, pages, tags_of, values

Tags = Tiff.ImageFileDirectory_v2
SUFFIXES = (".tif", ".tiff", ".btf", ".tf2", ".tf8", ".gtif", ".gtiff", ".ptif", ".qptiff", ".svs", ".lsm")
GDAL_NODATA = 42113
WHITE_IS_ZERO, GREY, RGB, PALETTE, CMYK, YCBCR = 0, 1, 2, 3, 5, 6  # PhotometricInterpretation
PREMULTIPLIED, ALPHA = 1, 2  # ExtraSamples
UNSIGNED, SIGNED = 1, 2  # SampleFormat
JPEG = (6, 7)  # Compression
COMMON = (1, 2, 3, 4, 5, 6, 7, 8, 32773, 32946)  # the compressions that every build of Pillow decodes


def accepts(head: bytes) -> bool:
    return head[:4] in (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


def count(file: BinaryIO) -> int:
    return len(pages(file))


def read(file: BinaryIO, request: Request) -> tuple[np.ndarray, int]:
    found = pages(file)
    request.check_page(len(found))
    page = found[request.page]
    tags = tags_of(file, page)
    _check(file, tags, request)
    if _is_ordinary(tags) and not page.plane:
        try:
            with quiet_libtiff():
                image = _open(file, page, tags)
                image.load()
        except (SyntaxError, KeyError, ValueError, OSError) as error:
            # Pillow has no mode or no codec for some of these, which tifffile may have.
            if tags.get(Tiff.COMPRESSION, 1) in COMMON and isinstance(error, OSError):
                raise FreesamError("the TIFF is truncated or damaged") from error
        else:
            return pillow.convert(image, request.bands), len(found)
    try:
        samples = _by_tifffile(file, page, tags)
    except ImportError:
        samples = _by_pillow(file, page, tags)
    return _to_rgb(samples, tags, request.bands), len(found)


def _check(file: BinaryIO, tags: Tags, request: Request) -> None:
    starts = values(tags, Tiff.TILEOFFSETS) or values(tags, Tiff.STRIPOFFSETS)
    if not (starts and Tiff.IMAGEWIDTH in tags and Tiff.IMAGELENGTH in tags):
        raise FreesamError("the TIFF is truncated or damaged")
    request.check_size(tags[Tiff.IMAGEWIDTH], tags[Tiff.IMAGELENGTH])
    # Some writers overstate an uncompressed strip; the decoder notices if one is really short.
    if tags.get(Tiff.COMPRESSION, 1) != 1:
        sizes = values(tags, Tiff.TILEBYTECOUNTS) or values(tags, Tiff.STRIPBYTECOUNTS)
        starts = tuple(map(sum, zip(starts, sizes, strict=False)))
    if max(starts, default=0) > os.fstat(file.fileno()).st_size:
        raise FreesamError("the TIFF is truncated")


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


def _by_tifffile(file: BinaryIO, page: Page, tags: Tags) -> np.ndarray:
    """Upright H x W x bands. ImportError if tifffile or the codec is missing."""
    import tifffile

    file.seek(0)
    with tifffile.TiffFile(file) as tiff:
        stored = tiff.pages[page.directory].aspage()
        planes, depth, height, width, bands = stored.shaped
        if depth != 1:
            raise FreesamError("a TIFF volume (ImageDepth) cannot be read; save it as a stack of pages")
        try:
            if page.plane:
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
    if samples.dtype.itemsize == 1 and (bits := values(tags, Tiff.BITSPERSAMPLE, 1)[0]) < 8:
        palette = stored.photometric == PALETTE
        samples = samples.astype(np.uint8) * np.uint8(1 if palette else 255 // (2**bits - 1))
    return upright(samples, tags.get(ExifTags.Base.Orientation))


def _by_pillow(file: BinaryIO, page: Page, tags: Tags) -> np.ndarray:
    """The same without tifffile, for the layouts that Pillow decodes without losing bits."""
    bits, kind = values(tags, Tiff.BITSPERSAMPLE, 1)[0], values(tags, Tiff.SAMPLEFORMAT, 1)[0]
    bands, planar = tags.get(Tiff.SAMPLESPERPIXEL, 1), tags.get(Tiff.PLANAR_CONFIGURATION, 1) != 1
    # Pillow swaps the bytes of these once more after libtiff has.
    swapped = tags.prefix == b"MM" and tags.get(Tiff.COMPRESSION, 1) != 1 and (bits > 16 or kind != UNSIGNED)
    if not page.plane:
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
    raise FreesamError("reading this kind of TIFF needs an extra: pip install 'freesam[tiff]'")


def _reads_native(file: BinaryIO, page: Page, tags: Tags) -> bool:
    return "B" not in _open(file, page, tags).tile[0].args[0]  # type: ignore[attr-defined]


def _to_rgb(samples: np.ndarray, tags: Tags, bands: tuple[int, ...] | None) -> np.ndarray:
    space = tags.get(Tiff.PHOTOMETRIC_INTERPRETATION, GREY)
    if space == PALETTE:
        colours = (np.array(tags[Tiff.COLORMAP]).reshape(3, -1).T >> 8).astype(np.uint8)
        return to_rgb(colours[samples[..., 0]], bands)
    if space == CMYK and samples.dtype.kind == "u":
        inks = (samples[..., :4] >> (8 * samples.itemsize - 8)).astype(np.uint8)
        return pillow.convert(Image.frombytes("CMYK", inks.shape[1::-1], inks.tobytes()), bands)
    decoded_to_rgb = space == YCBCR and tags.get(Tiff.COMPRESSION) in JPEG
    if space not in (WHITE_IS_ZERO, GREY, RGB) and samples.shape[2] > 1 and not decoded_to_rgb:
        raise FreesamError(f"cannot read {samples.dtype} samples in TIFF's colour space {space}")
    no_data = None
    with suppress(KeyError, ValueError):
        no_data = float(str(tags[GDAL_NODATA]).strip("\0").replace(",", "."))
    premultiplied = PREMULTIPLIED in values(tags, Tiff.EXTRASAMPLES)
    pixels = to_rgb(samples, bands, alpha=_alpha(tags), premultiplied=premultiplied, no_data=no_data)
    return np.invert(pixels, out=pixels) if space == WHITE_IS_ZERO and samples.shape[2] == 1 else pixels
