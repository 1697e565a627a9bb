"""A job's items: its images, the names of their results, and their prompts."""

import pickle
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from freesam.errors import FreesamError
from freesam.io.prompts.entries import Source
from freesam.io.prompts.yolo_dataset import Dataset
from freesam.io.scratch import decode
from freesam.jobs.inputs.categories import Categories
from freesam.jobs.inputs.index import Index
from freesam.jobs.inputs.listing import claim_name, list_files
from freesam.jobs.inputs.prompt_index import PromptIndex
from freesam.jobs.work import Inputs, Item, JobPrompts

_PROMPT_SUFFIXES = {".json", ".jsonl", ".csv", ".xml", ".yaml", ".yml", ".txt"}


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
    ) -> None:
        """`page` counts from 0, or is "all". `is_result` names the files in a prompt folder that are not
        prompts. `version_1` is as for `list_files`."""
        self._index, self._length, self._bands = Index(), 0, bands
        self._source = None
        if isinstance(prompts, Path):
            self._source = Source(prompts, prompts.name or str(prompts), is_result)
        try:
            list_files(self._index, inputs, output, version_1=version_1)
            for item in self._items(prompts, prompts_format, page):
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

    def _items(self, prompts: JobPrompts, format: str | None, page: int | str | None) -> Iterator[Item]:
        index, unnamed = self._index, 0
        source = None if self._source is None else PromptIndex(index, self._source, format)
        self._has_labels = source is not None and source.has_labels
        common = None if isinstance(prompts, Path) else prompts
        self.header = source.header if source else {"categories": Categories().settle()}
        for file, *texts in index.stream("SELECT id, path, inside, stem FROM files ORDER BY id"):
            path, inside, stem = map(decode, texts)
            # Skipped files claim their names too, so that changing the prompts renames nothing.
            item = Item(Path(path), claim_name(index, stem, own=True), inside, 0, common)
            image_id = None
            if source is not None:
                if (found := source.of(file, path)) is None:
                    unnamed += 1
                    continue
                image, image_id = found[0], found[0].id
                file_name = image.reference if image.declared else inside
                item = replace(item, file_name=file_name, prompts=found[1], size=image.size)
            for number, one in enumerate(self._pages(item, page)):
                if image_id is None:
                    yield replace(one, image_id=self._length + 1)
                else:
                    yield replace(one, image_id=f"{image_id}-page{number + 1}" if number else image_id)
        if unnamed:
            count = "1 image" if unnamed == 1 else f"{unnamed} images"
            # A job that does nothing must not end as a success.
            idle = not self._length and not index.all("SELECT 1 FROM notes WHERE problem LIMIT 1")
            index.note(f"left out {count} that {prompts} does not name", problem=idle)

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
