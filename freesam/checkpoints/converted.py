"""The header of freesam's own file, as docs/file-format.md specifies it. Imports no torch."""

import json
import os
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from freesam import __version__
from freesam.errors import FreesamError
from freesam.io.headers import has_key, read_metadata, with_checksum

FORMAT_VERSION = 1

_VERSION_KEY = "freesam.format_version"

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
        return with_checksum({_VERSION_KEY: str(FORMAT_VERSION), "freesam.written_by": __version__, **texts})


def is_converted(path: str | os.PathLike[str]) -> bool:
    """Whether the header marks this as a converted file. It may still be damaged, or of a newer version."""
    # Either key: with one of them damaged, the file must not pass for a plain state dict.
    return any(has_key(Path(path), key) for key in (_VERSION_KEY, "freesam.architecture"))


def read_header(path: Path) -> Header:
    """The file's metadata. Raises if the file is truncated, damaged or of an unknown format version."""
    metadata = read_metadata(path, _VERSION_KEY, FORMAT_VERSION)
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
