"""Formats whose deep samples Pillow rescales, cuts to 8 bits or refuses: Netpbm, FITS, SGI, JPEG 2000, 12-bit
JPEG and AVIF."""

import math
import re
import struct
from collections.abc import Callable
from typing import BinaryIO, NamedTuple

import numpy as np

from freesam.errors import FreesamError
from freesam.io.images import jpeg
from freesam.io.images.raster import Raster
from freesam.io.images.samples import upright

JPEG_2000 = (b"\xff\x4f\xff\x51", b"\0\0\0\x0cjP  ")  # how a bare codestream starts, and a JP2 file
HEADERS = 1 << 16  # bytes
_NETPBM = re.compile(rb"P([2356Ff])" + rb"(?:\s|#[^\r\n]*+)++([-+.\deE]+)" * 3 + rb"\s")
_FITS_TYPES = {16: ">i2", 32: ">i4", 64: ">i8", -32: ">f4", -64: ">f8"}


class Deep(NamedTuple):
    width: int
    height: int
    pixel_bytes: int
    decode: Callable[[], Raster]  # ImportError if it needs imagecodecs


def open_deep(file: BinaryIO) -> Deep | None:
    """Reads the header. None for a file that Pillow decodes without loss."""
    file.seek(0)
    head = file.read(8)
    for signature, opener in (
        (jpeg.START, _open_jpeg),
        ((b"P2", b"P3", b"P5", b"P6", b"PF", b"Pf"), _open_netpbm),
        (b"SIMPLE  ", _open_fits),
        (b"\x01\xda\0\x02", _open_sgi),
        (JPEG_2000, _open_jpeg2000),
    ):
        if head.startswith(signature):
            file.seek(0)
            try:
                return opener(file)
            except (struct.error, KeyError, ValueError) as error:
                raise FreesamError("the image's header is truncated or damaged") from error
    return None


def is_deep_avif(file: BinaryIO) -> bool:
    """By the high_bitdepth flag of its codec's configuration."""
    file.seek(0)
    flags = re.match(rb".{4}ftyp.*?av1C..(.)", file.read(HEADERS), re.S)
    return flags is not None and bool(flags[1][0] & 0x40)


def open_avif(file: BinaryIO, shallow: Raster) -> Deep:
    """`shallow` is the same image in 8 bits."""

    def decode() -> Raster:
        samples = upright(_by_imagecodecs("avif", _whole(file), index=0), shallow.orientation)
        alpha = samples.shape[2] - 1 if samples.shape[2] in (2, 4) else None
        return shallow._replace(samples=samples, alpha=alpha, bits=10 if samples.max() < 1024 else 12)

    height, width, bands = shallow.samples.shape
    return Deep(width, height, 2 * bands, decode)


def _open_jpeg(file: BinaryIO) -> Deep | None:
    bits, width, height, bands = jpeg.frame(file.read(HEADERS))
    if bits <= 8:
        return None

    def decode() -> Raster:
        if jpeg.END not in (data := _whole(file)):  # the decoder would make up the rest
            raise OSError("the JPEG is truncated")
        return Raster(_by_imagecodecs("jpeg8", data))

    return Deep(width, height, 2 * bands, decode)


def _open_netpbm(file: BinaryIO) -> Deep | None:
    header = _NETPBM.match(file.read(HEADERS))
    if header is None or (header[1].isdigit() and int(header[4]) < 256):
        return None
    kind, width, height = header[1], int(header[2]), int(header[3])
    shape = height, width, 3 if kind in b"36F" else 1

    def decode() -> Raster:
        file.seek(header.end())
        if kind in b"23":
            return Raster(_shaped(np.array(re.sub(rb"#.*", b"", file.read()).split(), np.uint16), shape))
        if kind in b"56":
            return Raster(_stored(file, ">u2", shape))
        return Raster(_stored(file, "<f4" if float(header[4]) < 0 else ">f4", shape)[::-1])

    return Deep(width, height, shape[2] * (2 if kind.isdigit() else 4), decode)


def _open_fits(file: BinaryIO) -> Deep | None:
    """The first image, if it is not compressed. The planes of a cube are its bands."""
    cards: dict[bytes, bytes] = {}
    while not int(cards.get(b"NAXIS", 0)):
        while (card := file.read(80)).rstrip() != b"END":
            if not card:
                return None
            cards[card[:8].rstrip()] = card[10:].partition(b"/")[0].strip(b" '")
        file.seek(-file.tell() % 2880, 1)
    dtype = _FITS_TYPES.get(int(cards[b"BITPIX"]))
    if dtype is None or cards.get(b"XTENSION", b"IMAGE") != b"IMAGE":
        return None
    width, height, bands = (int(cards.get(b"NAXIS%d" % axis, 1)) for axis in (1, 2, 3))
    scale, zero = (
        float(cards.get(*card).replace(b"D", b"E")) for card in ((b"BSCALE", b"1"), (b"BZERO", b"0"))
    )
    start = file.tell()

    def decode() -> Raster:
        file.seek(start)
        stored = np.moveaxis(_stored(file, dtype, (bands, height, width)), 0, 2)[::-1]
        masked = (stored == int(cards[b"BLANK"])).all(2) if b"BLANK" in cards else None
        if (scale, zero) != (1, 0):
            stored = stored * np.result_type(dtype, np.float32).type(scale) + zero
        return Raster(stored, masked=masked)

    return Deep(width, height, bands * max(4, np.dtype(dtype).itemsize), decode)


def _open_sgi(file: BinaryIO) -> Deep:
    """Uncompressed. Pillow's decoder of run lengths can give both bytes of a sample."""
    width, height, bands = struct.unpack(">6x3H", file.read(12))

    def decode() -> Raster:
        file.seek(512)
        samples = np.moveaxis(_stored(file, ">u2", (bands, height, width)), 0, 2)[::-1]
        return Raster(samples, alpha=bands - 1 if bands in (2, 4) else None)

    return Deep(width, height, 2 * bands, decode)


def _open_jpeg2000(file: BinaryIO) -> Deep | None:
    boxes = b""  # those that describe the image
    while (box := file.read(8))[:4] != JPEG_2000[0]:
        length, kind = struct.unpack(">I4s", box)
        body = int.from_bytes(file.read(8)) - 16 if length == 1 else length - 8
        if kind == b"jp2h":
            boxes = file.read(body)
        elif kind != b"jp2c":
            file.seek(max(body, 0), 1)
    right, bottom, left, top, bands, depth = struct.unpack(">4I16xHB", file.read(35))
    bits = (depth & 127) + 1
    if bits <= 8 and bands <= 4:
        return None
    roles = boxes.partition(b"cdef")[2]  # a count, then each channel with its type and its colour
    channels = struct.iter_unpack(">HH2x", roles[2:][: 6 * int.from_bytes(roles[:2])])
    alpha, role = next(((channel, role) for channel, role in channels if role in (1, 2)), (None, 0))

    def decode() -> Raster:
        samples = _by_imagecodecs("jpeg2k", _whole(file))
        return Raster(samples, alpha, premultiplied=role == 2, bits=bits, aerial=True)

    return Deep(right - left, bottom - top, bands * math.ceil(bits / 8), decode)


def _by_imagecodecs(codec: str, data: bytes, **options: int) -> np.ndarray:
    import imagecodecs

    return np.atleast_3d(getattr(imagecodecs, f"{codec}_decode")(data, **options))


def _whole(file: BinaryIO) -> bytes:
    file.seek(0)
    return file.read()


def _stored(file: BinaryIO, dtype: str, shape: tuple[int, ...]) -> np.ndarray:
    return _shaped(np.fromfile(file, dtype, math.prod(shape)), shape)


def _shaped(samples: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    if len(samples) < math.prod(shape):
        raise FreesamError("the image is truncated")
    return samples[: math.prod(shape)].reshape(shape)
