"""A job's items: its images, the names of their results, and their prompts."""

import itertools
import os
import pickle
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from freesam.errors import FreesamError, SettingError
from freesam.io.prompts.entries import Image, Source
from freesam.io.prompts.yolo_dataset import Dataset
from freesam.io.scratch import decode
from freesam.jobs.inputs.categories import Categories
from freesam.jobs.inputs.index import Index
from freesam.jobs.inputs.listing import claim_name, list_files
from freesam.jobs.inputs.prompt_index import PromptIndex
from freesam.jobs.inputs.splits import with_splits
from freesam.jobs.work import Inputs, Item, JobPrompts
from freesam.masks.records import Mask, Prompt

_PROMPT_SUFFIXES = {".json", ".jsonl", ".geojson", ".csv", ".xml", ".yaml", ".yml", ".txt"}


class Catalogue:
    """Built up front and kept on disk. Several threads may iterate over it at once."""

    header: dict[str, Any]  # COCO's "categories", and the prompt file's "info" and "licenses"

    def __init__(
        self,
        inputs: Inputs,
        output: Path,
        prompts: JobPrompts,
        page: int | str | None,
        prompts_format: str | None = None,
        *,
        bands: tuple[int, ...] | None = None,
        is_result: Callable[[str], bool] = lambda path: False,
        version_1: bool = False,
        min_score: float = 0,
        class_names: Mapping[int, str] | None = None,
        val_fraction: float | None = None,
    ) -> None:
        """`page` counts from 0, or is "all". `is_result` names the files in a prompt folder that are not
        prompts. `version_1` is as for `list_files`. With a `val_fraction`, the items are a dataset's."""
        self._index, self._length, self._bands, self._min_score = Index(), 0, bands, min_score
        self._scored = self._unscored = self._kept = 0
        self._is_dataset = val_fraction is not None
        categories = Categories(class_names, from_zero=self._is_dataset)
        self._source = None
        if isinstance(prompts, Path):
            self._source = Source(prompts, prompts.name or str(prompts), is_result)
        try:
            list_files(self._index, inputs, output, version_1=version_1)
            source = self._source and PromptIndex(self._index, self._source, prompts_format, categories)
            self._has_labels = source is not None and source.has_labels
            self.header = source.header if source else {"categories": _settled(categories, prompts)}
            placed = self._items(prompts, source, categories, page)
            items: Iterator[Item] = (item for item, _ in placed)
            if val_fraction is not None:
                stated = Dataset(self._source).splits() if self._source and self._has_labels else ()
                items = with_splits(self._index, placed, stated, val_fraction)
            for item in items:
                self._length += 1
                self._index.run("INSERT INTO items VALUES (NULL, ?)", pickle.dumps(item))
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._index.close()

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Item]:
        return (pickle.loads(item) for (item,) in self._index.stream("SELECT item FROM items ORDER BY id"))

    def image_files(self) -> Iterator[Path]:
        """Every listed image, with or without prompts."""
        return (Path(decode(path)) for (path,) in self._index.stream("SELECT path FROM files"))

    def prompt_files(self) -> Iterator[Path]:
        """The prompt file, or all that may be one in the prompt folder. YOLO's names and labels too."""
        sources = [] if self._source is None else [self._source]
        if sources and self._has_labels:
            dataset = Dataset(sources[0])
            sources.append(dataset.labels)
            yield from filter(None, [dataset.names, Dataset(dataset.labels).names])
        for source in sources:
            found = source.files(_PROMPT_SUFFIXES) if source.path.is_dir() else [source]
            yield from (one.path for one in found)

    def problems(self) -> Iterator[str]:
        """One line for each input that the job cannot use."""
        return self._notes(problem=True)

    def warnings(self) -> Iterator[str]:
        return self._notes(problem=False)

    def _notes(self, *, problem: bool) -> Iterator[str]:
        query = "SELECT message FROM notes WHERE problem = ? ORDER BY place, id"
        return (message for (message,) in self._index.stream(query, problem))

    def _items(
        self, prompts: JobPrompts, source: PromptIndex | None, categories: Categories, page: int | str | None
    ) -> Iterator[tuple[Item, str]]:
        """Each with its path inside its input folder."""
        index, unnamed, count = self._index, 0, 0
        are_negatives = self._is_dataset and source is not None and source.omits_empty_images
        common = prompts if isinstance(prompts, tuple) else None
        for file, *texts in index.stream("SELECT id, path, inside, stem FROM files ORDER BY id"):
            path, inside, stem = map(decode, texts)
            # Skipped files claim their names too, so that changing the prompts renames nothing.
            item = Item(Path(path), claim_name(index, stem, own=True), inside, 0, common)
            image_id = None
            if isinstance(prompts, dict):
                item = _with_masks(item, prompts[os.path.abspath(path)], categories)
            elif source is not None:
                try:
                    found = source.of(file, path)
                except FreesamError as error:
                    index.note(f"{path}: {error}")
                    continue
                if found is None:
                    unnamed += 1
                    if not are_negatives:
                        continue
                    found = Image("", "", ""), ()
                image, image_id = found[0], found[0].id
                file_name = image.reference if image.declared else inside
                item = replace(item, file_name=file_name, prompts=self._confident(found[1]), size=image.size)
            for number, one in enumerate(self._pages(item, page)):
                count += 1
                own = count if image_id is None else f"{image_id}-page{number + 1}" if number else image_id
                yield replace(one, image_id=own), inside
        if source is not None and isinstance(prompts, Path):
            source.features.note_unused(str(prompts))
            self._check_scores(prompts)
        if unnamed:
            images = "1 image" if unnamed == 1 else f"{unnamed} images"
            # A job that does nothing must not end as a success.
            idle = not count and not index.has_problems()
            fate = "kept as negatives:" if are_negatives else "left out"
            index.note(f"{fate} {images} that {prompts} does not name", problem=idle)

    def _confident(self, prompts: tuple[Prompt, ...]) -> tuple[Prompt, ...]:
        if not self._min_score:
            return prompts
        unscored = sum(prompt.score is None for prompt in prompts)
        self._unscored, self._scored = self._unscored + unscored, self._scored + len(prompts) - unscored
        kept = tuple(one for one in prompts if one.score is None or one.score >= self._min_score)
        self._kept += len(kept)
        return kept

    def _check_scores(self, prompts: Path) -> None:
        if self._unscored and not self._scored:
            raise SettingError(f"--min-score needs a detector's scores, and {prompts} has none")
        if self._scored and not self._kept:
            raise SettingError(f"--min-score {self._min_score:g} is above every score in {prompts}")
        if self._unscored:
            self._index.note(f"{prompts}: prompts kept for having no score: {self._unscored}", problem=False)

    def _pages(self, item: Item, page: int | str | None) -> Iterator[Item]:
        if not isinstance(page, str):
            yield replace(item, page=page)
            return
        from freesam.io.images import count_pages

        try:
            pages = count_pages(item.path, self._bands)
        except FreesamError:  # reading the image will report the error
            pages = 1
        for number in range(pages):
            name = item.name
            if pages != 1:
                name = claim_name(self._index, f"{item.name}-page{number + 1}", own=False)
            yield replace(item, name=name, page=number)


def _settled(categories: Categories, prompts: JobPrompts) -> list[dict[str, Any]]:
    """Those of a job without a prompt file."""
    if isinstance(prompts, dict):
        for mask in itertools.chain.from_iterable(prompts.values()):
            categories.see(mask.prompt or Prompt())
    return categories.settle()


def _with_masks(item: Item, masks: tuple[Mask, ...], categories: Categories) -> Item:
    prompts = tuple(categories.complete(mask.prompt or Prompt()) for mask in masks)
    completed = (replace(mask, prompt=prompt) for mask, prompt in zip(masks, prompts, strict=True))
    return replace(item, prompts=prompts, masks=tuple(completed))
