"""A folder with a prompt file for each image."""

from collections.abc import Iterator
from pathlib import Path

from freesam.errors import FreesamError
from freesam.io.prompts import formats, json_files
from freesam.io.prompts.entries import Entry, Note, Source
from freesam.io.prompts.yolo_tasks import YOLO_FORMATS

_SUFFIXES = {
    "voc": {".xml"},
    "labelme": {".json"},
    "label-studio": {".json", ""},  # as its cloud storage writes tasks
    "roboflow": {".json"},
    "createml": {".json"},
    "grounded-sam": {".json"},
    "geojson": {".geojson"},
    "amg": {".json", ".csv"},
}


def read(folder: Source, format: str | None) -> Iterator[Entry]:
    path = folder.path
    chosen, *others = [format] if format else _formats(folder)
    if chosen in YOLO_FORMATS:
        if others:
            choice = f"--prompts-format {others[0]} reads those instead"
            yield Note(f"{path}: reading its YOLO labels, not its {others[0]} files; {choice}", problem=False)
        yield from formats.READERS[chosen](folder)
    elif chosen not in _SUFFIXES:
        raise FreesamError(f"{path} is a folder, but {chosen} prompts are one file: give that file")
    elif others:
        raise _either(path, chosen, others[0])
    else:
        if chosen == "voc" and (path / "Annotations").is_dir():
            folder = folder._replace(path=path / "Annotations")
        yield from _files(folder, chosen, is_named=bool(format))


def _formats(folder: Source) -> list[str]:
    """The format of the first file of each suffix that has one. YOLO comes first."""
    found, has_text = dict[str, str](), False
    for source in folder.files({".txt", ".xml", ".json", ".csv", ".geojson"}):
        suffix = source.path.suffix.lower()
        has_text = has_text or suffix == ".txt"
        if suffix not in found:
            format = _format(source)
            if format in _SUFFIXES or (format, suffix) == ("yolo", ".txt"):
                found[suffix] = format
    if not found and not has_text:
        kinds = "YOLO labels (.txt files), Pascal VOC files, or JSON files of single images"
        raise FreesamError(f"{folder.path}: the folder holds no {kinds}; for COCO or a table, give the file")
    return sorted(set(found.values()), key=lambda format: (format != "yolo", format)) or ["yolo"]


def _format(source: Source) -> str:
    """Empty if the file is damaged, or holds no prompts."""
    try:
        return formats.detect(source)
    except FreesamError:
        return ""


def _is_damaged_or_empty(source: Source) -> bool:
    """Such a file may have the folder's format, unlike sound JSON of another kind, such as notes.json."""
    try:
        return source.path.suffix.lower() != ".json" or not any(json_files.records(source))
    except FreesamError:
        return True


def _files(folder: Source, format: str, *, is_named: bool) -> Iterator[Entry]:
    count = 0
    for source in folder.files(_SUFFIXES[format]):
        name, found = source.name, _format(source)
        if found != format and found in _SUFFIXES and not is_named:
            raise _either(folder.path, format, found)
        try:
            if found == format or (found in ("", "jsonl") and (is_named or _is_damaged_or_empty(source))):
                count += 1
                for entry in formats.READERS[format](source):
                    yield entry._replace(file=name) if isinstance(entry, Note) else entry
            else:
                yield Note(f"{name}: left out, because it is not a {format} file", problem=False, file=name)
        except FreesamError as failure:
            yield Note(str(failure), file=name)
    if not count:
        raise FreesamError(f"{folder.path}: the folder holds no {format} files")


def _either(folder: Path, *names: str) -> FreesamError:
    return FreesamError(
        f"{folder} holds both {' and '.join(sorted(names))} files: choose with --prompts-format"
    )
