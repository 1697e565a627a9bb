"""A PNG's chunks. Pillow refuses a file whose colour profile or text inflates to over 1 MB."""

import struct
from typing import BinaryIO

SIGNATURE = b"\x89PNG\r\n\x1a\n"
_METADATA = (b"iCCP", b"tEXt", b"zTXt", b"iTXt")


def without_metadata(file: BinaryIO) -> bytes:
    """The file with no colour profile and no text, except the EXIF that some writers store as text."""
    file.seek(len(SIGNATURE))
    kept = [SIGNATURE]
    while len(start := file.read(8)) == 8:
        rest = file.read(int.from_bytes(start[:4]) + 4)
        if start[4:] not in _METADATA or rest.startswith(b"Raw profile type exif"):
            kept += [start, rest]
    return b"".join(kept)


def decoded_bytes(head: bytes) -> int:
    width, height, bits = struct.unpack_from(">16xIIB", head)
    return int(width * height * (8 if bits == 16 else 4))
