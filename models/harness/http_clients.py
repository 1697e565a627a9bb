"""Clients that put load on `freesam serve` and check its masks. Each call is meant for its own process."""

import http.client
import itertools
import json
import os
import time
from pathlib import Path
from typing import Any, NamedTuple

Click = tuple[dict[str, Any], str]  # a prompt, and the `counts` of the mask that it must give


class Case(NamedTuple):
    file: Path  # a JPEG
    clicks: list[Click]


class Tally:
    def __init__(self) -> None:
        self.requests = self.wrong = 0
        self.click_ms: list[float] = []


class _Connection:
    def __init__(self, port: int) -> None:
        self.tally, self._http = Tally(), http.client.HTTPConnection("127.0.0.1", port, timeout=60)

    def _post(self, path: str, body: bytes, kind: str) -> tuple[Any, float]:
        start = time.perf_counter()
        self._http.request("POST", path, body, {"Content-Type": kind})
        reply = self._http.getresponse().read()
        milliseconds = 1000 * (time.perf_counter() - start)
        self.tally.requests += 1
        return json.loads(reply), milliseconds

    def upload(self, case: Case) -> str:
        """With a comment segment that makes the bytes new to the server."""
        jpeg, comment = case.file.read_bytes(), b"\xff\xfe\x00\x22" + os.urandom(16).hex().encode()
        reply, _ = self._post("/v1/images", jpeg[:2] + comment + jpeg[2:], "image/jpeg")
        self.tally.wrong += "id" not in reply
        return str(reply.get("id"))

    def click(self, id: str, click: Click) -> None:
        body = json.dumps({"prompts": [click[0]]}).encode()
        reply, milliseconds = self._post(f"/v1/images/{id}/masks", body, "application/json")
        self.tally.click_ms.append(milliseconds)
        self.tally.wrong += [mask["segmentation"]["counts"] for mask in reply.get("masks", ())] != [click[1]]


class Client(NamedTuple):
    port: int
    cases: list[Case]

    def click(self, pause: float, stop: Path | None, count: int | None = None) -> Tally:
        """Clicks on one image `count` times, or until the path `stop` exists."""
        connection = _Connection(self.port)
        id = connection.upload(self.cases[0])
        for click in itertools.islice(itertools.cycle(self.cases[0].clicks), count):
            if stop and stop.exists():
                break
            connection.click(id, click)
            time.sleep(pause)
        return connection.tally

    def label(self, index: int, start: float, period: float, uploads: int, clicks: int) -> Tally:
        """Uploads an image each `period` seconds from the time `start`, and clicks on it."""
        connection = _Connection(self.port)
        for turn in range(uploads):
            time.sleep(max(0, start + turn * period - time.time()))
            case = self.cases[(index * uploads + turn) % len(self.cases)]
            id = connection.upload(case)
            for number in range(clicks):
                connection.click(id, case.clicks[(index + turn + number) % len(case.clicks)])
        return connection.tally
