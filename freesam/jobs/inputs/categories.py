"""A job's categories. Prompts may give ids, names or both, and COCO wants both."""

import re
from dataclasses import replace
from typing import Any

from freesam.masks.records import Prompt

_DEFAULT = "object"


class Categories:
    """`declare` and `see` come first, then `settle`, then `complete`."""

    def __init__(self) -> None:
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
        for key in sorted({key for key, _ in self._seen if key is not None}):
            self.declare({"id": key, "name": str(key)})
        self._ids = {record["name"]: key for key, record in reversed(self._records.items())}
        names = {name for key, name in self._seen if key is None and name is not None}
        needs_default = (None, None) in self._seen or not (names or self._records)
        new = sorted((names | {_DEFAULT} if needs_default else names) - set(self._ids))
        for name in new:  # a column of class numbers keeps them as ids
            if re.fullmatch("0|[1-9][0-9]{0,8}", name) and int(name) not in self._records:
                self._add(int(name), name)
        first = max(self._records, default=0) + 1
        for key, name in enumerate([name for name in new if name not in self._ids], first):
            self._add(key, name)
        return list(self._records.values())

    def complete(self, prompt: Prompt) -> Prompt:
        key = prompt.category_id
        if key is None:
            if prompt.category is None and len(self._records) == 1:
                return prompt
            key = self._ids[prompt.category or _DEFAULT]
        return replace(prompt, category_id=key, category=prompt.category or self._records[key]["name"])

    def _add(self, key: int, name: str) -> None:
        self._ids[name] = key
        self.declare({"id": key, "name": name})
