"""A job's categories. Prompts may give ids, names or both, and COCO wants both."""

import re
from dataclasses import replace
from itertools import count
from typing import Any

from freesam.masks.records import Prompt

_DEFAULT = "object"
_NUMBER = re.compile("0|[1-9][0-9]{0,8}")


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
        names = {name for key, name in self._seen if key is None and name is not None}
        if (None, None) in self._seen or not (names or self._records):
            names.add(_DEFAULT)
        names -= {record["name"] for record in self._records.values()}
        # A column of class numbers keeps them as ids.
        keys = {name: int(name) for name in sorted(names) if _NUMBER.fullmatch(name)}
        keys = {name: key for name, key in keys.items() if key not in self._records}
        keys |= zip(sorted(names - keys.keys()), count(max([*self._records, *keys.values()], default=0) + 1))
        self._records |= {key: {"id": key, "name": name} for name, key in keys.items()}
        self._ids = {record["name"]: key for key, record in reversed(self._records.items())}
        return list(self._records.values())

    def complete(self, prompt: Prompt) -> Prompt:
        key = prompt.category_id
        if key is None:
            if prompt.category is None and len(self._records) == 1:
                return prompt
            key = self._ids[prompt.category or _DEFAULT]
        return replace(prompt, category_id=key, category=prompt.category or self._records[key]["name"])
