"""A whole job: what is left of it goes to an engine or a cluster, and the results to the ledger."""

import contextlib
import hashlib
import os
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path

from freesam.checkpoints.sources import identify
from freesam.io.records import Prompt
from freesam.jobs.catalogue import Catalogue
from freesam.jobs.engine import Engine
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
    record = asdict(settings) | {"model": model, "page": page + 1 if isinstance(page, int) else page}
    if isinstance(prompts, Path):  # by name alone, so that after a correction only its images are done again
        record["prompts"] = os.path.basename(os.path.abspath(prompts))
    else:
        record["prompts"] = prompts and [prompt.box or prompt.points for prompt in prompts]
    if settings.format == "coco":  # its one file would lose the images that a later run does not name
        names = sorted(os.path.basename(os.path.abspath(path)) for path in images)
        record["inputs"] = names if len(names) < 5 else hashlib.sha256(repr(names).encode()).hexdigest()
    return record | record.pop("generator")


def run(
    catalogue: Catalogue,
    settings: Settings,
    machine: Machine,
    ledger: Ledger,
    report: Callable[[Outcome, bool], None],
) -> list[Path]:
    """Tell `report` of each item, and whether it was done before. Gives the files of the whole job."""

    ledger.require_free(name for name, _ in whole_job_files(settings, catalogue.header, lambda: iter(())))

    def remaining() -> Iterator[Item]:
        for item in catalogue:
            if (earlier := ledger.recall(item)) is None:
                yield item
            else:
                report(earlier, True)

    if machine.workers is None and machine.ray is None:
        outcomes = Engine(settings, machine).outcomes(remaining(), ledger.commit)
    else:
        from freesam.jobs import cluster

        outcomes = (ledger.commit(outcome) for outcome in cluster.outcomes(remaining(), settings, machine))
    with contextlib.closing(outcomes):  # its threads must stop writing before the ledger's lock is given up
        for outcome in outcomes:
            report(outcome, False)

    def parts() -> Iterator[tuple[Item, str]]:
        return ((item, done.part) for item in catalogue if (done := ledger.recall(item)) is not None)

    if next(parts(), None) is None:
        return []
    return [
        ledger.store_whole(name, pieces)
        for name, pieces in whole_job_files(settings, catalogue.header, parts)
    ]
