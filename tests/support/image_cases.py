"""A small image in each EXIF orientation, and writers of 16-bit PNGs and of GeoTIFFs."""

import struct
import zlib

import numpy as np
import tifffile

UPRIGHT = np.random.default_rng(0).integers(0, 256, (4, 6, 3), dtype=np.uint8)

# How a camera stores the upright picture under each EXIF orientation.
STORED = {
    1: UPRIGHT,
    2: UPRIGHT[:, ::-1],
    3: UPRIGHT[::-1, ::-1],
    4: UPRIGHT[::-1],
    5: UPRIGHT.transpose(1, 0, 2),
    6: np.rot90(UPRIGHT),
    7: UPRIGHT[::-1, ::-1].transpose(1, 0, 2),
    8: np.rot90(UPRIGHT, -1),
}


def write_deep_png(path, samples):
    """H x W x channels as a 16-bit PNG, which Pillow can write only for grey."""
    height, width, channels = samples.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {1: 0, 2: 4, 3: 2, 4: 6}[channels], 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in samples)
    body = png_chunk(b"IHDR", header) + png_chunk(b"IDAT", zlib.compress(rows)) + png_chunk(b"IEND", b"")
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + body)


def png_chunk(kind, body):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


def scene(bands=3, size=(64, 128)):
    """H x W x bands of int64 levels. Every band, and the lower half of it, runs from 0 to 255."""
    levels = np.random.default_rng(2).integers(0, 256, (*size, bands))
    levels[-1, -2], levels[-1, -1] = 0, 255
    return levels


def write_tiff(path, samples, *, no_data=None, valid=None, **options):
    """H x W x bands as GDAL lays them out. `valid` is H x W bool, for a mask in the same file."""
    bands = samples.shape[2]
    options = {"photometric": "rgb" if bands > 2 else "minisblack", "metadata": None} | options
    if no_data is not None:
        options["extratags"] = [(42113, "s", 0, str(no_data))]
    with tifffile.TiffWriter(path) as writer:
        writer.write(samples if bands > 1 else samples[..., 0], **options)
        if valid is not None:
            writer.write(valid, photometric="mask", subfiletype=4, compression="zlib", metadata=None)
    return path
