"""A JPEG's segments, to tell one that lacks only its end marker from one that is cut short."""

import re
from collections.abc import Iterator

START, END = b"\xff\xd8", b"\xff\xd9"
_SCAN, _FRAMES = 0xDA, {0xC0, 0xC1, 0xC2, 0xC3}
_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd9\xff]")  # one that has a length
# Arbitrary coded data, also after each of the restart markers that the decoder may be waiting for.
_NOISE = b"".join(bytes(range(37, 255, 7)) + bytes([0xFF, restart]) for restart in range(0xD0, 0xD8)) * 2


def frame(data: bytes) -> tuple[int, int, int, int]:
    """The bits per sample, width, height and number of components. Zeros if the header is missing."""
    header = next((body for marker, body in _segments(data) if marker in _FRAMES and len(body) > 5), bytes(6))
    return header[0], int.from_bytes(header[3:5]), int.from_bytes(header[1:3]), header[5]


def decoded_bytes(head: bytes) -> int:
    """0 if the frame's header comes later."""
    bits, width, height, bands = frame(head)
    return width * height * max(3, bands * -(-bits // 8))


def has_every_scan(data: bytes) -> bool:
    """Whether there are scans for the last bit of all 64 coefficients of each component."""
    scans = (body for marker, body in _segments(data) if marker == _SCAN and len(body) > 3)
    finished = sum(scan[0] * (scan[-2] - scan[-3] + 1) for scan in scans if scan[-1] & 15 == 0)
    return finished >= 64 * frame(data)[3]


def with_noise(data: bytes) -> bytes:
    """Decodes as `data + END` does only if the last scan is complete, so that the decoder skips the noise."""
    padding = max(0, len(data) - len(data.rstrip(b"\0")) - 2)  # as an unfinished download has
    return data[: len(data) - padding].rstrip(b"\xff") + _NOISE + END


def _segments(data: bytes) -> Iterator[tuple[int, bytes]]:
    end = 0
    while marker := _MARKER.search(data, end):
        start = marker.end()
        end = start + int.from_bytes(data[start : start + 2])
        if end <= len(data):
            yield marker[0][1], data[start + 2 : end]
