"""The layouts of YOLO datasets, from Ultralytics, Darknet and CVAT: their label files and class names."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

import yaml  # type: ignore[import-untyped]

from freesam.errors import FreesamError, first_line
from freesam.io.prompts.entries import Header, Note, Source
from freesam.io.prompts.values import integer, need, text

_NAMES = (
    "classes.names",
    "classes.txt",
    "data.yaml",
    "dataset.yaml",
    "obj.names",
    "data.yml",
    "_darknet.labels",
)
_ROW = re.compile(r"\d+(\.0*)?( [-+.,\deE]+){4,}")
_OTHER_TEXT = re.compile(r"classes|labels|readme.*|licen[cs]e|train|val|valid|test|trainval", re.IGNORECASE)
_IMAGE = re.compile(r".*\.(jpe?g|png|bmp|tiff?|webp)", re.IGNORECASE)
_ABOVE_IMAGES = re.compile(r"(.+)[\\/]images([\\/].*)?")


class Dataset:
    def __init__(self, source: Source) -> None:
        """source: a folder, a dataset's YAML file, or one label file."""
        self.categories: list[Header | Note] = []
        self.settings: dict[str, Any] = {}  # of its YAML file
        path = source.path
        self.names = path if is_yaml(path) else _nearest_names(source)
        if self.names:
            self._read_names(Source(self.names, self.names.name), required=is_yaml(path))
        if is_yaml(path):
            path = _root(path.parent, self.settings)
        self.labels = source._replace(path=path / "labels" if os.path.isdir(path / "labels") else path)

    def files(self) -> Iterator[Source]:
        labels = self.labels
        files = filter(_is_labels, labels.files({".txt"})) if labels.path.is_dir() else iter([labels])
        if (first := next(files, None)) is None:
            raise FreesamError(f"{labels.path}: the folder holds no YOLO labels (.txt files)")
        return chain([first], files)

    def _read_names(self, source: Source, *, required: bool) -> None:
        try:
            self.settings, names = read_names(source)
        except FreesamError as problem:
            if required:
                raise
            self.categories = [Note(f"{problem}, so class numbers are used instead", problem=False)]
        else:
            self.categories = [Header("category", {"id": key, "name": name}) for key, name in names.items()]

    def splits(self) -> Iterator[tuple[str, Path]]:
        """Each split that its YAML file states, with each of the split's folders or listed images."""
        if self.names is None:
            return
        root = _stated_root(self.names.parent, self.settings)
        for split in ("train", "val", "test"):
            stated = self.settings.get(split) or []
            for path in (root / str(one) for one in (stated if isinstance(stated, list) else [stated])):
                if os.path.isfile(path):
                    with Source(path, path.name).open() as file:
                        yield from ((split, path.parent / line.strip()) for line in file if line.strip())
                elif os.path.isdir(path):
                    yield split, path


def read_names(source: Source) -> tuple[dict[str, Any], dict[int, str]]:
    """A YAML file's settings, and the class names in it or on the lines of a text file."""
    try:
        with source.open() as file:
            # This loader leaves 007 and "no" as text, and builds no objects.
            settings = dict(yaml.load(file, yaml.BaseLoader)) if is_yaml(source.path) else {}
            names = need(settings, "names") if is_yaml(source.path) else file.read().splitlines()
        return settings, numbered_names(names)
    except (ValueError, TypeError, yaml.YAMLError) as error:
        raise FreesamError(f"{source.name}: cannot read its names ({first_line(error)})") from None


def numbered_names(names: Any) -> dict[int, str]:
    """From a mapping, or from a list that starts at class 0. A blank name is none."""
    if isinstance(names, str):
        raise FreesamError("names is not a list")
    pairs = names.items() if isinstance(names, Mapping) else enumerate(names)
    found = {integer(key, "a class"): text(name, "a name") for key, name in pairs}
    return {key: name for key, name in found.items() if name}


def is_yaml(path: Path) -> bool:
    return path.suffix.lower() in (".yaml", ".yml") and not path.is_dir()


def _stated_root(folder: Path, settings: dict[str, Any]) -> Path:
    # Ultralytics looks for a relative `path` in a folder of its own, often the one above.
    stated = str(settings.get("path") or ".")
    return next(filter(os.path.isdir, (folder / stated, folder.parent / stated)), folder)


def _root(folder: Path, settings: dict[str, Any]) -> Path:
    """Where a YAML file in `folder` says that its dataset is."""
    root = _stated_root(folder, settings)
    splits = (
        os.path.abspath(root / str(settings[key])) for key in settings.keys() & {"train", "val", "test"}
    )
    homes = [home[1] for split in splits if os.path.isdir(split) and (home := _ABOVE_IMAGES.fullmatch(split))]
    is_elsewhere = homes and not any(Path(home).is_relative_to(os.path.abspath(root)) for home in homes)
    return Path(os.path.commonpath(homes)) if is_elsewhere else root


def recognises(path: Path) -> bool:
    return is_yaml(path) or bool(_ROW.fullmatch(_first_row(path)))


def label_rows(source: Source) -> Iterator[tuple[str, list[str]]]:
    """The origin and the cells of each row that is not blank."""
    with source.open() as file:
        for line, row in enumerate(file, 1):
            if cells := row.partition("#")[0].split():
                yield f"{source.name} line {line}", cells


def _first_row(path: Path) -> str:
    with suppress(FreesamError):  # reading its rows reports the error
        for _, cells in label_rows(Source(path, "")):
            return " ".join(cells)
    return ""


def _is_labels(file: Source) -> bool:
    """Datasets also have class names, notes and lists of images. Any other text is labels, good or bad."""
    row = _first_row(file.path)
    return bool(_ROW.fullmatch(row)) or not (_OTHER_TEXT.fullmatch(file.path.stem) or _IMAGE.fullmatch(row))


def _nearest_names(source: Source) -> Path | None:
    """Datasets keep the file two levels above labels/train. classes.txt may be the labels of classes.jpg."""
    folder = Path(os.path.abspath(source.path if source.path.is_dir() else source.path.parent))
    paths = (place / name for place in (folder / "labels", folder, *folder.parents[:2]) for name in _NAMES)
    found = (path for path in paths if os.path.isfile(path) and not source.is_ignored(str(path)))
    return next((path for path in found if not _ROW.fullmatch(_first_row(path))), None)
