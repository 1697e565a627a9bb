"""The header of freesam's own file, as docs/file-format.md specifies it. Imports no torch."""

import json
import os
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from freesam import __version__
from freesam.errors import FreesamError

FORMAT_VERSION = 1

_VERSION_KEY = "freesam.format_version"
_LONGEST_HEADER = 100_000_000  # safetensors' own limit

Record = dict[str, Any]


@dataclass(frozen=True)
class Header:
    """A converted file's metadata. Each field is stored under `freesam.<name>`, all but the first as JSON."""

    precision: str
    architecture: Record
    recipes: Record
    checksums: Record
    calibration: Record
    source: Record

    def to_metadata(self) -> dict[str, str]:
        texts = {
            f"freesam.{name}": value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
            for name, value in vars(self).items()
        }
        return {_VERSION_KEY: str(FORMAT_VERSION), "freesam.written_by": __version__, **texts}


def is_converted(path: str | os.PathLike[str]) -> bool:
    """Whether the file says that freesam wrote it. It may still be damaged, or of a newer version."""
    try:
        return f'"{_VERSION_KEY}"'.encode() in _header_bytes(Path(path))[1]
    except OSError:
        return False


def read_header(path: Path) -> Header:
    """The metadata of a file that is whole, and of a format version that this release knows."""
    length, text = _header_bytes(path)
    if len(text) < length:
        raise FreesamError("the file is truncated: it ends inside its header")
    try:
        entries = json.loads(text)
        metadata = entries.pop("__metadata__")
        version = metadata[_VERSION_KEY]
        needed = 8 + length + max((entry["data_offsets"][1] for entry in entries.values()), default=0)
    except (LookupError, TypeError, ValueError) as error:
        raise FreesamError("the file's header is damaged") from error
    if version != str(FORMAT_VERSION):
        raise FreesamError(
            f"the file has format version {version}, and freesam {__version__} reads only version "
            f"{FORMAT_VERSION}: upgrade to a newer freesam"
        )
    if (size := path.stat().st_size) < needed:
        raise FreesamError(f"the file is truncated: it has {size:,} of {needed:,} bytes")
    records = [_record(metadata, field.name) for field in fields(Header)[1:]]
    return Header(str(metadata.get("freesam.precision")), *records)


def _record(metadata: dict[str, str], name: str) -> Record:
    try:
        record = json.loads(metadata[f"freesam.{name}"])
    except (KeyError, TypeError, ValueError):
        record = None
    if not isinstance(record, dict):
        raise FreesamError(f"the file's header is damaged: freesam.{name} is missing or not a JSON object")
    return record


def _header_bytes(path: Path) -> tuple[int, bytes]:
    """The length that a safetensors file declares for its header, and as much of the header as there is."""
    with path.open("rb") as file:
        start = file.read(9)
        length = int.from_bytes(start[:8], "little")
        if start[8:] != b"{" or not 0 < length <= _LONGEST_HEADER:
            return 0, b""
        return length, b"{" + file.read(length - 1)
