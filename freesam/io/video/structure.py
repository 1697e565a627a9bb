"""Finding damage that FFmpeg passes over in silence.

It ends a cut-off Matroska, WebM or AVI file as if it were whole, and skips a broken Matroska cluster, which
would renumber all later frames.
"""

import os
from typing import BinaryIO, NamedTuple

CUT_OFF, DAMAGED = "cut off", "damaged"

_HEADER, _SEGMENT, _CLUSTER = 0x1A45DFA3, 0x18538067, 0x1F43B675
_ELEMENTS = {
    *(_HEADER, _SEGMENT, 0xEC, 0xBF),  # with padding and checksums, which may be anywhere
    *(0x114D9B74, 0x1549A966, 0x1654AE6B, 0x1C53BB6B, 0x1941A469, 0x1043A770, 0x1254C367, _CLUSTER),
    *(0xE7, 0x5854, 0xA7, 0xAB, 0xA3, 0xA0, 0xAF),  # in a cluster
}


class Flaw(NamedTuple):
    position: int  # no packet from this byte on can be trusted
    kind: str


def first_flaw(file: BinaryIO) -> Flaw | None:
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    head = file.read(12)
    if head[:4] == b"RIFF":  # an AVI that was written as a stream states the largest size
        return Flaw(size, CUT_OFF) if size - 8 < int.from_bytes(head[4:8], "little") < 2**32 - 1 else None
    return _in_matroska(file, size) if int.from_bytes(head[:4]) == _HEADER else None


def _in_matroska(file: BinaryIO, size: int) -> Flaw | None:
    """An element is an id, a length and content. Steps into the segment and clusters, and over the rest."""
    position, previous, end = 0, 0, None
    while position < (end or size):
        file.seek(position)
        head = file.read(12).ljust(12, b"\xff")
        id_bytes = 9 - head[0].bit_length()  # both numbers begin with their own length, in unary
        length_bytes = 9 - head[id_bytes].bit_length()
        element, start = int.from_bytes(head[:id_bytes]), position + id_bytes + length_bytes
        if start > size:
            return Flaw(position, CUT_OFF)
        if element not in _ELEMENTS or length_bytes > 8:
            return Flaw(previous, DAMAGED)  # the damage began inside the element before
        unknown = (1 << 7 * length_bytes) - 1
        length = int.from_bytes(head[id_bytes : id_bytes + length_bytes]) & unknown
        if element == _SEGMENT and length != unknown:
            end = start + length
        previous, position = position, start if element in (_SEGMENT, _CLUSTER) else start + length
        if position > size:
            return Flaw(previous, CUT_OFF)
    return None
