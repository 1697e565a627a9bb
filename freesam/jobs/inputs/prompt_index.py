"""A prompt file's prompts, by the job's files."""

import pickle
from dataclasses import replace
from pathlib import Path
from typing import Any

from freesam.io.prompts import read_prompts
from freesam.io.prompts.entries import Category, Header, Image, Note, Row
from freesam.io.prompts.values import is_undecoded
from freesam.io.scratch import decode, encode
from freesam.jobs.inputs import matching
from freesam.jobs.inputs.categories import Categories
from freesam.jobs.inputs.index import Index
from freesam.masks.records import Prompt


class PromptIndex:
    def __init__(self, index: Index, path: Path, format: str | None = None) -> None:
        self._index, self._categories, self._is_folder = index, Categories(), path.is_dir()
        self._name = path.name or str(path)
        self.header: dict[str, Any] = {}
        self._load(path, format)
        self.header["categories"] = self._categories.settle()
        index.run("CREATE INDEX rows_by_key ON rows (key)")
        matching.index_aliases(index)
        self._match()

    def of(self, file: int, path: str) -> tuple[Image, tuple[Prompt, ...]] | None:
        """None if the prompt file does not name the file."""
        query = "SELECT images.image, whole FROM matches JOIN images ON id = matches.image WHERE file = ?"
        claims = sorted(
            ((not whole, pickle.loads(image)) for image, whole in self._index.all(query, file)),
            key=lambda claim: claim[0],
        )
        images: list[Image] = []
        for loose, image in claims:
            # Table rows may spell one image in two ways, but two COCO images or label files are distinct.
            if len(claims) > 1 and (loose or (images and (image.declared or image.mirrored))):
                other = next(other for _, other in claims if other is not image)
                self._complain(
                    image, f"{image.reference} and {other.reference} ({other.origin}) both match {path}"
                )
            else:
                images.append(image)
        if not images:
            return (Image("", "", ""), ()) if self._is_folder else None
        query = "SELECT id, row FROM rows WHERE key = ?"
        rows = sorted(row for image in images for row in self._index.all(query, encode(image.key)))
        prompts = self._join([pickle.loads(row) for _, row in rows])
        return images[0], tuple(map(self._categories.complete, prompts))

    def _load(self, path: Path, format: str | None) -> None:
        index, last, plain = self._index, None, False
        for entry in read_prompts(path, format):
            match entry:
                case Row(key, prompt, joins):
                    # A row that joins another may leave the category to it.
                    if not joins or prompt.category is not None or prompt.category_id is not None:
                        self._categories.see(prompt)
                    else:
                        plain = True
                    index.run("INSERT INTO rows VALUES (NULL, ?, ?)", encode(key), pickle.dumps(entry))
                case Image(key) if key != last or entry.declared:
                    last = key
                    new = index.run(
                        "INSERT OR IGNORE INTO images VALUES (NULL, ?, ?)", encode(key), pickle.dumps(entry)
                    )
                    if entry.declared and not new:
                        cause = "has the id of an earlier image, and is left out"
                        self._complain(entry, f"{entry.reference} {cause}")
                case Category(record):
                    self._categories.declare(record)
                case Header(key, value):
                    self.header[key] = value
                case Note(message, problem):
                    place = message.partition(" line ")[0] if self._is_folder else ""
                    index.note(message, problem=problem, place=place)
        if plain:
            self._see_uncategorised()

    def _see_uncategorised(self) -> None:
        """Register the default category if some object has no category in any of its rows."""
        key, named = None, dict[Any, bool]()
        for row_key, row in self._index.stream("SELECT key, row FROM rows ORDER BY key"):
            if row_key != key:
                if not all(named.values()):
                    break
                key, named = row_key, {}
            prompt = pickle.loads(row).prompt
            named[prompt.id] = named.get(prompt.id) or (prompt.category_id, prompt.category) != (None, None)
        if not all(named.values()):
            self._categories.see(Prompt())

    def _match(self) -> None:
        index, absent = self._index, 0
        order = "key" if self._is_folder else "id"
        for number, key, data in index.stream(f"SELECT id, key, image FROM images ORDER BY {order}"):
            image = pickle.loads(data)
            files, whole = matching.find(index, image)
            if len(files) == 1:
                index.run("INSERT INTO matches VALUES (?, ?, ?)", files[0], number, whole)
            elif files:
                paths = (
                    decode(index.all("SELECT path FROM files WHERE id = ?", f)[0][0]) for f in sorted(files)
                )
                self._complain(image, f"{image.reference} may be {' or '.join(paths)}: give its whole path")
            elif count := index.all("SELECT count(*) FROM rows WHERE key = ?", key)[0][0]:
                hint = "; if it is there, save the prompts as UTF-8" * is_undecoded(image.reference)
                skipped = "its prompt is" if count == 1 else f"its {count} prompts are"
                self._complain(
                    image, f"image {image.reference} is not among the inputs, so {skipped} skipped{hint}"
                )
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
            ours = {name: vars(prompt)[name] for name in ("box", "category_id", "category", "score")}
            new = {
                name: value
                for name, value in ours.items()
                if value is not None and value != vars(first)[name]
            }
            if clash := [name for name in new if name != "score" and vars(first)[name] is not None]:
                cause = f"id {prompt.id} has another {clash[0]} in {first.origin}"
                self._index.note(f"{prompt.origin}: {cause}: give each object its own id")
            else:
                prompts[key] = replace(first, points=first.points + prompt.points, **new)
        usable = []
        for prompt in prompts.values():
            if prompt.box is not None or any(label for _, _, label in prompt.points):
                usable.append(prompt)
            else:
                cause = "background points need a box or a foreground point with the same id"
                self._index.note(f"{prompt.origin}: {cause}")
        return usable

    def _complain(self, image: Image, cause: str) -> None:
        self._index.note(f"{f'{self._name} ' * image.declared}{image.origin}: {cause}")
