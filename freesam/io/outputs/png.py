"""Fast PNG files of masks. Pillow would spend most of its time trying row filters, which they do not need."""

import struct
import zlib

import numpy as np


def blank_rows(size: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
    """The rows of an 8-bit image of H x W zeros, and a view of their pixels."""
    rows = np.zeros((size[0], 1 + size[1]), np.uint8)  # each starts with its filter: 0, none
    return rows, rows[:, 1:]


def png_of(rows: np.ndarray, palette: bytes = b"") -> bytes:
    """rows: from `blank_rows`. Without a palette, the image is grey."""
    deflate = zlib.compressobj(1, strategy=zlib.Z_RLE)
    chunks = (
        b"IHDR" + struct.pack(">IIBB3x", rows.shape[1] - 1, rows.shape[0], 8, 3 if palette else 0),
        *([b"PLTE" + palette] if palette else []),
        b"IDAT" + deflate.compress(rows.data) + deflate.flush(),
        b"IEND",
    )
    framed = (struct.pack(">I", len(one) - 4) + one + struct.pack(">I", zlib.crc32(one)) for one in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)
