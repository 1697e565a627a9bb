"""A whole job: what is left of it goes to an engine or a cluster, and the results to the ledger."""

import contextlib
import hashlib
import os
import sqlite3
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import asdict
from pathlib import Path

from freesam.checkpoints.sources import identify
from freesam.errors import FreesamError
from freesam.io.records import Prompt
from freesam.jobs.catalogue import Catalogue
from freesam.jobs.engine import Engine
from freesam.jobs.index import encode
from freesam.jobs.ledger import Ledger, Record
from freesam.jobs.rendering import whole_job_files
from freesam.jobs.work import Item, Machine, Outcome, Settings


def describe(
    settings: Settings, images: list[Path], prompts: Path | tuple[Prompt, ...] | None, page: int | str | None
) -> Record:
    """The settings as the ledger compares them. A model's file is known by its content, not by its place."""
    model = identify(settings.model)
    if isinstance(model, Path):
        with model.open("rb") as file:
            model = f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}"
    record: Record = asdict(settings) | {"model": model, "page": page + 1 if isinstance(page, int) else page}
    if isinstance(prompts, Path):  # by name alone, so that after a correction only its images are done again
        record["prompts"] = os.path.basename(os.path.abspath(prompts))
    else:
        record["prompts"] = prompts and [prompt.box or prompt.points for prompt in prompts]
    if settings.format == "coco":  # its one file would lose the images that a later run does not name
        names = sorted(map(os.path.abspath, images))
        record["inputs"] = names if len(names) < 5 else hashlib.sha256(repr(names).encode()).hexdigest()
    record["generator"].pop("points_per_batch", None)  # it changes only the memory
    return record | record.pop("generator")


def run(
    catalogue: Catalogue,
    settings: Settings,
    machine: Machine,
    ledger: Ledger,
    report: Callable[[Outcome, bool], None],
) -> tuple[list[Path], int]:
    """Tell `report` of each item, and whether it was done before. Gives the files of the whole job, and how
    many images have results from earlier runs that this one has not confirmed."""

    ledger.require_free(name for name, _ in whole_job_files(settings, catalogue.header, lambda: iter(())))

    with _temporary_parts() as parts:

        def tell(outcome: Outcome, earlier: bool) -> None:
            parts.add(outcome)
            report(outcome, earlier)

        def remaining() -> Iterator[Item]:
            for item in catalogue:
                if (earlier := ledger.recall(item)) is None:
                    yield item
                else:
                    tell(earlier, True)

        # Closed, because its threads must stop writing before the ledger's lock is given up.
        with contextlib.closing(_outcomes(remaining(), settings, machine, ledger)) as outcomes:
            for outcome in outcomes:
                tell(outcome, False)
        others = sum(not parts.has(name) for name in ledger.earlier_names())
        if next(parts.of(catalogue), None) is None:
            return [], others
        files = whole_job_files(settings, catalogue.header, lambda: parts.of(catalogue))
        return [ledger.store_whole(name, pieces) for name, pieces in files], others


def _outcomes(
    items: Iterator[Item], settings: Settings, machine: Machine, ledger: Ledger
) -> Generator[Outcome, None, None]:
    if machine.workers is None and machine.ray is None:
        yield from Engine(settings, machine).outcomes(items, ledger.commit)
        return
    from freesam.jobs import cluster

    with contextlib.closing(cluster.outcomes(items, settings, machine)) as outcomes:
        yield from map(ledger.commit, outcomes)


@contextlib.contextmanager
def _temporary_parts() -> Iterator["_Parts"]:
    try:
        with contextlib.closing(_Parts()) as parts:
            yield parts
    except sqlite3.Error as error:
        raise FreesamError(
            f"cannot keep the job's index in the temporary folder (TMPDIR): {error}"
        ) from error


class _Parts:
    """The finished items' parts, in a temporary file: they come in any order, and may not fill the memory."""

    def __init__(self) -> None:
        self._database = sqlite3.connect("")
        self._database.execute("CREATE TABLE parts (name PRIMARY KEY, part)")

    def add(self, outcome: Outcome) -> None:
        if outcome.summary is not None:
            self._database.execute(
                "INSERT INTO parts VALUES (?, ?)", (encode(outcome.item.name), outcome.part)
            )

    def has(self, name: str) -> bool:
        return bool(self._database.execute("SELECT 1 FROM parts WHERE name = ?", [encode(name)]).fetchall())

    def of(self, items: Iterable[Item]) -> Iterator[tuple[Item, str]]:
        for item in items:
            for (part,) in self._database.execute(
                "SELECT part FROM parts WHERE name = ?", [encode(item.name)]
            ):
                yield item, part

    def close(self) -> None:
        self._database.close()
