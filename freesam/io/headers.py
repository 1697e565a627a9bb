"""The header of a safetensors file that freesam may have written. Imports no torch."""

import json
import zlib
from pathlib import Path

from freesam import __version__
from freesam.errors import FreesamError

_LONGEST_HEADER = 100_000_000  # safetensors' own limit
_CHECKSUM_KEY = "freesam.header_checksum"


def header_bytes(path: Path) -> tuple[int, bytes]:
    """The length that a safetensors file declares for its header, and as much of the header as there is."""
    with path.open("rb") as file:
        start = file.read(9)
        length = int.from_bytes(start[:8], "little")
        if start[8:] != b"{" or not 0 < length <= _LONGEST_HEADER:
            return 0, b""
        return length, b"{" + file.read(length - 1)


def has_key(path: Path, key: str) -> bool:
    """Whether the header names `key`. The file may still be damaged."""
    try:
        return f'"{key}"'.encode() in header_bytes(path)[1]
    except OSError:
        return False


def with_checksum(metadata: dict[str, str]) -> dict[str, str]:
    return metadata | {_CHECKSUM_KEY: _checksum(metadata)}


def _checksum(metadata: dict[str, str]) -> str:
    """Of freesam's own entries, so that other tools may reorder them or add theirs."""
    keys = sorted(key for key in metadata if key.startswith("freesam.") and key != _CHECKSUM_KEY)
    return str(zlib.crc32("".join(f"{key}\0{metadata[key]}\0" for key in keys).encode()))


def read_metadata(path: Path, version_key: str, newest: int) -> dict[str, str]:
    """The file's metadata. Raises if the file is truncated or damaged, or its version is past `newest`."""
    length, text = header_bytes(path)
    if len(text) < length:
        raise FreesamError("the file is truncated: it ends inside its header")
    try:
        entries = json.loads(text)
        metadata: dict[str, str] = entries.pop("__metadata__")
        version, checksum = metadata[version_key], _checksum(metadata)
        needed = 8 + length + max((entry["data_offsets"][1] for entry in entries.values()), default=0)
    except (LookupError, TypeError, ValueError) as error:
        raise FreesamError("the file's header is damaged") from error
    if version not in map(str, range(1, newest + 1)):
        raise FreesamError(
            f"the file has format version {version}, and freesam {__version__} reads only up to version "
            f"{newest}: upgrade to a newer freesam"
        )
    if metadata.get(_CHECKSUM_KEY, checksum) != checksum:  # files from version 0.1.0 have none
        raise FreesamError("the file's header is damaged: it has the wrong checksum")
    if (size := path.stat().st_size) < needed:
        raise FreesamError(f"the file is truncated: it has {size:,} of {needed:,} bytes")
    return metadata
