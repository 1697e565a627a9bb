"""A prompt file's prompts, by the job's files."""

import pickle
from dataclasses import replace
from pathlib import Path
from typing import Any

from freesam.io.prompts import read_prompts, renaming
from freesam.io.prompts.entries import Feature, Header, Image, Note, Row, Source
from freesam.io.prompts.values import normalized_part
from freesam.io.scratch import decode, encode
from freesam.jobs.inputs import matching
from freesam.jobs.inputs.categories import Categories
from freesam.jobs.inputs.features import Features
from freesam.jobs.inputs.index import Index
from freesam.masks.records import Prompt


class PromptIndex:
    def __init__(self, index: Index, source: Source, format: str | None, categories: Categories) -> None:
        self._index, self._categories, self._name = index, categories, source.name
        self.features = Features(index)
        self.has_labels = False  # YOLO's
        self._is_yolo = False  # where an image without a label file has no objects
        self._warned = self._has_scores = self._lists_images = False
        self.header: dict[str, Any] = {}
        self._load(source, format)
        self.header["categories"] = self._categories.settle()
        matching.index_aliases(index)
        self._match(order="key" if source.path.is_dir() or self._is_yolo else "id")
        # A detector has no row for an image in which it found nothing. After an error, a row may be lost.
        is_sound = index.all("SELECT 1 FROM matches LIMIT 1") and not index.has_problems()
        self.omits_empty_images = bool(is_sound and self._has_scores and not self._lists_images)

    def of(self, file: int, path: str) -> tuple[Image, tuple[Prompt, ...]] | None:
        """None if the prompt file does not name the file. Raises if features cannot be placed in it."""
        if self.features:
            return self._completed(Image("", "", ""), self.features.rows_in(Path(path)))
        query = "SELECT images.image, whole FROM matches JOIN images ON id = matches.image WHERE file = ?"
        found = self._index.all(f"{query} ORDER BY whole DESC, id", file)
        claims = [(not whole, pickle.loads(image)) for image, whole in found]
        images: list[Image] = []
        for loose, image in claims:
            # Table rows may spell one image in two ways, but two COCO images or label files are distinct.
            if len(claims) > 1 and (loose or (images and (image.declared or image.mirrored))):
                other = next(other for _, other in claims if other is not image)
                both = f"{image.reference} and {other.reference} ({other.origin})"
                self._complain(image, f"{both} both match {path}")
            else:
                images.append(image)
        if not images:
            return (Image("", "", ""), ()) if self._is_yolo else None
        if not self._warned and (caution := renaming.caution(images[0].reference, path)):
            self._warned = True
            self._index.note(caution, problem=False)
        query = "SELECT id, row FROM rows WHERE key = ?"
        rows = sorted(row for image in images for row in self._index.all(query, encode(image.key)))
        return self._completed(images[0], [pickle.loads(row) for _, row in rows])

    def _completed(self, image: Image, rows: list[Row]) -> tuple[Image, tuple[Prompt, ...]]:
        usable = (prompt for prompt in self._join(rows) if self._is_usable(prompt, image))
        return image, tuple(map(self._categories.complete, usable))

    def _load(self, source: Source, format: str | None) -> None:
        index, last = self._index, None
        for entry in read_prompts(source, format):
            match entry:
                case Row(key, prompt, joins):
                    self._see(key, prompt, joins)
                    self._has_scores |= prompt.score is not None
                    index.run("INSERT INTO rows VALUES (NULL, ?, ?)", encode(key), pickle.dumps(entry))
                case Feature(prompt):
                    self._see("", prompt, prompt.id is not None)
                    self.features.add(entry)
                case Image(key) if key != last or entry.declared:
                    self.has_labels = entry.mirrored
                    self._lists_images |= entry.declared or entry.mirrored or bool(entry.stem)
                    last, self._is_yolo = key, entry.mirrored and key != source.name
                    insert = "INSERT OR IGNORE INTO images VALUES (NULL, ?, ?)"
                    if not index.run(insert, encode(key), pickle.dumps(entry)) and entry.declared:
                        self._complain(entry, f"{entry.reference} has an earlier image's id, and is left out")
                case Header("category", record):
                    self._categories.declare(record)
                case Header(key, value):
                    self.header[key] = value
                case Note(message, problem, file):
                    index.note(message, problem=problem, place=file)
        index.run("CREATE INDEX rows_by_key ON rows (key)")
        if index.all("SELECT 1 FROM parts GROUP BY object HAVING NOT max(has_category) LIMIT 1"):
            self._categories.see(Prompt())

    def _see(self, key: str, prompt: Prompt, joins: bool) -> None:
        has_category = (prompt.category_id, prompt.category) != (None, None)
        if has_category or not joins:  # a part may leave the category to another
            self._categories.see(prompt)
        if joins:
            self._index.run("INSERT INTO parts VALUES (?, ?)", ascii((key, prompt.id)), has_category)

    def _match(self, order: str) -> None:
        index, absent = self._index, 0
        for number, key, data in index.stream(f"SELECT id, key, image FROM images ORDER BY {order}"):
            image = pickle.loads(data)
            files, whole = matching.find(index, image)
            if len(files) == 1:
                index.run("INSERT INTO matches VALUES (?, ?, ?)", files[0], number, whole)
            elif files:
                found = index.all("SELECT path FROM files WHERE id IN (?, ?) ORDER BY id", *files)
                paths = " or ".join(decode(path) for (path,) in found)
                self._complain(image, f"{image.reference} may be {paths}: give its whole path")
            elif count := index.all("SELECT count(*) FROM rows WHERE key = ?", key)[0][0]:
                skipped = "its prompt is" if count == 1 else f"its {count} prompts are"
                cause = f"image {image.reference} is not among the inputs, so {skipped} skipped"
                self._complain(image, cause)
            else:
                absent += 1
        if absent:
            message = f"{self._name}: images that have no prompts and are not among the inputs: {absent}"
            index.note(message, problem=False)
        orphans = "SELECT key, row, min(id) FROM rows WHERE key NOT IN (SELECT key FROM images) GROUP BY key"
        for key, row, _ in index.stream(orphans):
            origin = pickle.loads(row).prompt.origin
            index.note(f'{self._name} {origin}: image_id {decode(key)} is not in the file\'s "images"')

    def _join(self, rows: list[Row]) -> list[Prompt]:
        prompts: dict[Any, Prompt] = {}
        for number, (_, prompt, joins, _) in enumerate(rows):
            first = prompts.setdefault(key := (prompt.id,) if joins else number, prompt)
            if first is prompt:
                continue
            ours = {name: vars(prompt)[name] for name in ("box", "category_id", "category", "score", "size")}
            new = {name: value for name, value in ours.items() if value not in (None, vars(first)[name])}
            if clash := [name for name in new if name != "score" and vars(first)[name] is not None]:
                cause = f"id {prompt.id} has another {clash[0]} in {first.origin}"
                self._index.note(f"{prompt.origin}: {cause}: give each object its own id")
                if (first.category_id, first.category) == (None, None):  # which it left to this row
                    prompts[key] = replace(first, category_id=prompt.category_id, category=prompt.category)
            else:
                prompts[key] = replace(first, points=first.points + prompt.points, **new)
        return list(prompts.values())

    def _is_usable(self, prompt: Prompt, image: Image) -> bool:
        cause = normalized_part(prompt)
        if prompt.box is None and not any(label for _, _, label in prompt.points):
            cause = "background points need a box or a foreground point with the same id"
        if cause:
            self._complain(image._replace(origin=prompt.origin), cause)
        return not cause

    def _complain(self, image: Image, cause: str) -> None:
        self._index.note(f"{f'{self._name} ' * image.declared}{image.origin}: {cause}")
