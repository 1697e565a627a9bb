"""A streaming JSON reader. Unlike ijson, it accepts the NaN that Python detectors write."""

import json
import re
from collections import deque
from collections.abc import Iterator
from typing import Any, TextIO

from freesam.errors import FreesamError

_CHUNK = 1 << 16
_MARGIN = 32  # characters: a number, a literal or an escape that ends this near the buffer's end may be cut
_TOKEN = re.compile(r"\S")
_DECODER = json.JSONDecoder()


class JsonStream:
    def __init__(self, file: TextIO, name: str) -> None:
        self._file, self._name = file, name
        self._text, self._at, self._lines = "", 0, 0

    def peek(self) -> str:
        """The next character that is not whitespace, or "" at the end."""
        while (token := _TOKEN.search(self._text, self._at)) is None:
            self._at = len(self._text)
            if not self._more():
                return ""
        self._at = token.start()
        return token[0]

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                cut = error.pos + _MARGIN > len(self._text) or error.msg.startswith("Unterminated")
                if not (cut and self._more()):
                    raise self.error(error.msg.removesuffix(" at"), error.pos) from None
            except ValueError:
                raise self.error("a number is too long") from None
            else:
                if end + _MARGIN <= len(self._text) or not self._more():
                    self._at = end
                    return value

    def elements(self) -> Iterator[Any]:
        return (self.value() for _ in self._members("[", "]"))

    def items(self) -> Iterator[tuple[str, Any]]:
        """An object's, and none if it is not one. A list is an iterator, which the caller need not finish."""
        for _ in self._members("{", "}") if self.peek() == "{" else ():
            key = str(self.value())
            self._take(":")
            yield key, (value := self.elements() if self.peek() == "[" else self.value())
            deque(value if isinstance(value, Iterator) else (), maxlen=0)

    def _members(self, opening: str, closing: str) -> Iterator[None]:
        self._take(opening)
        while self.peek() != closing:
            yield
            if self.peek() != closing:
                self._take(",")
        self._take(closing)

    def _take(self, character: str) -> None:
        if (found := self.peek()) != character:
            raise self.error(f"expected {character!r}" if found else "the file is cut short")
        self._at += 1

    def _more(self) -> bool:
        # Doubling keeps the time for one long value linear.
        if not (chunk := self._file.read(max(_CHUNK, len(self._text) - self._at))):
            return False
        self._lines += self._text.count("\n", 0, self._at)
        self._text, self._at = self._text[self._at :] + chunk, 0
        return True

    def error(self, cause: str, at: int | None = None) -> FreesamError:
        line = self._lines + self._text.count("\n", 0, self._at if at is None else at) + 1
        return FreesamError(f"{self._name} line {line}: not valid JSON ({cause})")
