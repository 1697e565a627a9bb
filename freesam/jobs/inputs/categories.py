"""A job's categories. Prompts may give ids, names or both, and COCO wants both."""

import re
from collections.abc import Mapping
from dataclasses import replace
from itertools import count
from typing import Any

from freesam.errors import SettingError
from freesam.masks.records import Prompt

_DEFAULT = "object"
_NUMBER = re.compile("0|[1-9][0-9]{0,8}")


class Categories:
    """`declare` and `see` come first, then `settle`, then `complete`."""

    def __init__(self, names: Mapping[int, str] | None = None, *, from_zero: bool = False) -> None:
        """names: by id, in place of those in the prompts. from_zero: renumber them, in their ids' order."""
        self._names, self._from_zero = names or {}, from_zero
        self._numbers: dict[int, int] = {}
        self._default = 0  # the id for a prompt without a category
        self._records: dict[int, dict[str, Any]] = {}
        self._seen: dict[tuple[int | None, str | None], None] = {}
        self._ids: dict[str | None, int] = {}

    def declare(self, record: dict[str, Any]) -> None:
        self._records.setdefault(record["id"], record)

    def see(self, prompt: Prompt) -> None:
        self._seen[prompt.category_id, prompt.category] = None

    def settle(self) -> list[dict[str, Any]]:
        """COCO's category list. Generated ids follow the sorted names, so row order does not matter."""
        for key, name in self._seen:
            if key is not None and name is not None:
                self.declare({"id": key, "name": name})
        for key, name in self._names.items():
            self._records[key] = self._records.get(key, {}) | {"id": key, "name": name}
        for key in sorted({key for key, _ in self._seen if key is not None}):
            if self._names and key not in self._records:
                raise SettingError(f"--class-names has no name for category {key}; a list starts at 0")
            self.declare({"id": key, "name": str(key)})
        names = {name for key, name in self._seen if key is None and name is not None}
        is_named = len(self._names) == 1 and self._seen.keys() == {(None, None)}
        if ((None, None) in self._seen and not is_named) or not (names or self._records):
            names.add(_DEFAULT)
        names -= {record["name"] for record in self._records.values()}
        # A column of class numbers keeps them as ids.
        keys = {name: int(name) for name in sorted(names) if _NUMBER.fullmatch(name)}
        keys = {name: key for name, key in keys.items() if key not in self._records}
        keys |= zip(sorted(names - keys.keys()), count(max([*self._records, *keys.values()], default=0) + 1))
        self._records |= {key: {"id": key, "name": name} for name, key in keys.items()}
        self._ids = {record["name"]: key for key, record in reversed(self._records.items())}
        self._default = self._ids.get(_DEFAULT, min(self._names, default=0))
        if not self._from_zero:
            return list(self._records.values())
        self._numbers = {key: number for number, key in enumerate(sorted(self._records))}
        return [self._records[key] | {"id": number} for key, number in self._numbers.items()]

    def complete(self, prompt: Prompt) -> Prompt:
        key = prompt.category_id
        if key is None:
            if prompt.category is None and len(self._records) == 1 and not self._names:
                return prompt
            key = self._ids[prompt.category] if prompt.category else self._default
        name = self._names.get(key) or prompt.category or self._records[key]["name"]
        return replace(prompt, category_id=self._numbers.get(key, key), category=name)
