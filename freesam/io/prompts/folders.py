"""A folder with a prompt file for each image."""

from collections.abc import Iterator
from pathlib import Path

from freesam.errors import FreesamError, first_line
from freesam.io.prompts import formats, json_files
from freesam.io.prompts.entries import Entry, Note, Source
from freesam.io.prompts.yolo_tasks import YOLO_FORMATS
from freesam.io.walking import walk

_SUFFIXES = {
    "voc": {".xml"},
    "labelme": {".json"},
    "label-studio": {".json", ""},  # as its cloud storage writes tasks
    "roboflow": {".json"},
    "createml": {".json"},
    "grounded-sam": {".json"},
    "amg": {".json", ".csv"},
}


def read(folder: Path, format: str | None) -> Iterator[Entry]:
    chosen, *others = [format] if format else _formats(folder)
    if chosen in YOLO_FORMATS:
        if others:
            choice = f"--prompts-format {others[0]} reads those instead"
            yield Note(
                f"{folder}: reading its YOLO labels, not its {others[0]} files; {choice}", problem=False
            )
        yield from formats.READERS[chosen](Source(folder, ""))
    elif chosen not in _SUFFIXES:
        raise FreesamError(f"{folder} is a folder, but {chosen} prompts are one file: give that file")
    elif others:
        raise _either(folder, chosen, others[0])
    else:
        is_voc_root = chosen == "voc" and (folder / "Annotations").is_dir()
        yield from _files(folder / "Annotations" if is_voc_root else folder, chosen, is_named=bool(format))


def _formats(folder: Path) -> list[str]:
    """The format of the first file of each suffix that has one. YOLO comes first."""
    found, has_text = dict[str, str](), False
    for name, _ in walk(folder, {".txt", ".xml", ".json", ".csv"}):
        suffix = Path(name).suffix.lower()
        has_text = has_text or suffix == ".txt"
        if suffix not in found:
            format = _format(Source(folder / name, name))
            if format in _SUFFIXES or (format, suffix) == ("yolo", ".txt"):
                found[suffix] = format
    if not found and not has_text:
        kinds = "YOLO labels (.txt files), Pascal VOC files, or JSON files of single images"
        raise FreesamError(f"{folder}: the folder holds no {kinds}; for COCO or a table, give the file")
    return sorted(set(found.values()), key=lambda format: (format != "yolo", format)) or ["yolo"]


def _format(source: Source) -> str:
    """Empty if the file is damaged, or holds no prompts."""
    try:
        return formats.detect(source) if source.path.is_file() else ""
    except (FreesamError, OSError, UnicodeError, RecursionError):
        return ""


def _is_damaged_or_empty(source: Source) -> bool:
    """Such a file may have the folder's format, unlike sound JSON of another kind, such as notes.json."""
    try:
        return source.path.suffix.lower() != ".json" or not any(json_files.records(source))
    except FreesamError:
        return True


def _files(folder: Path, format: str, *, is_named: bool) -> Iterator[Entry]:
    count = 0
    for name, error in walk(folder, _SUFFIXES[format]):
        source = Source(folder / name, name)
        found = format if error else _format(source)
        if found != format and found in _SUFFIXES and not is_named:
            raise _either(folder, format, found)
        try:
            if error:
                raise error
            if found == format or (found in ("", "jsonl") and (is_named or _is_damaged_or_empty(source))):
                count += 1
                for entry in formats.READERS[format](source):
                    yield entry._replace(file=name) if isinstance(entry, Note) else entry
            else:
                yield Note(f"{name}: left out, because it is not a {format} file", problem=False, file=name)
        except FreesamError as failure:
            yield Note(str(failure), file=name)
        except (OSError, UnicodeError, RecursionError) as failure:
            yield Note(f"cannot read {source.path}: {first_line(failure)}", file=name)
    if not count:
        raise FreesamError(f"{folder}: the folder holds no {format} files")


def _either(folder: Path, *names: str) -> FreesamError:
    return FreesamError(
        f"{folder} holds both {' and '.join(sorted(names))} files: choose with --prompts-format"
    )
