"""What `segment` and `embed` share: their options for many images, and showing a job as it runs."""

import contextlib
import os
import time
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from freesam.checkpoints.sources import identify
from freesam.cli.console import FAILED, USAGE, print_line, print_result, reporting
from freesam.errors import FreesamError, SettingError

if TYPE_CHECKING:
    from freesam.io.records import Prompt
    from freesam.jobs.work import Machine, Outcome, Settings

BandsOption = Annotated[
    str | None,
    typer.Option(metavar="R,G,B", help="Which bands of a file to use, from 1: three, or one for grey."),
]
PageOption = Annotated[
    str | None, typer.Option(metavar="N|all", help="Which page of a file with several to use, from 1.")
]
MaxPixelsOption = Annotated[int | None, typer.Option(metavar="N", min=1, help="Refuse a larger image.")]
WorkersOption = Annotated[
    int | None,
    typer.Option(metavar="N", min=1, help="Run N copies of the model on Ray, each with its own GPU."),
]
RayOption = Annotated[str | None, typer.Option(metavar="ADDRESS", help="Join this Ray cluster.")]
OverwriteOption = Annotated[
    bool, typer.Option("--overwrite", help="Delete an earlier job's results in OUT, and start again.")
]


def parse_bands(text: str | None) -> tuple[int, ...] | None:
    if text is None:
        return None
    parts = [part.strip() for part in text.split(",")]
    if len(parts) not in (1, 3) or not all(part.isdecimal() and int(part) > 0 for part in parts):
        raise FreesamError(f"--bands takes one or three band numbers, from 1, as in 4,3,2, not {text!r}")
    return tuple(map(int, parts))


def _parse_page(text: str | None) -> int | str | None:
    if text is None or text == "all":
        return text
    if not text.isdecimal() or int(text) < 1:
        raise FreesamError(f"--page takes a number from 1, or all, not {text!r}")
    return int(text) - 1


def _require_folder(output: Path) -> None:
    nearest = next(path for path in (output, *output.absolute().parents) if os.path.exists(path))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise FreesamError(f"cannot write to {output}: {nearest} is not a writable folder")


def run_job(
    images: list[Path],
    output: Path,
    settings: "Settings",
    machine: "Machine",
    *,
    prompts: "Path | tuple[Prompt, ...] | None" = None,
    page: str | None,
    overwrite: bool,
) -> None:
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    from freesam.jobs import runner
    from freesam.jobs.catalogue import Catalogue
    from freesam.jobs.ledger import Ledger

    tally = _Tally(output)
    with contextlib.ExitStack() as stack:
        with reporting(USAGE):
            identify(settings.model)
            _require_folder(output)
            pages = _parse_page(page)
            record = runner.describe(settings, images, prompts, pages)
            # Trying prompts on a few named pictures replaces their results, as one expects.
            casual = (
                settings.format == "png"
                and not isinstance(prompts, Path)
                and not any(map(os.path.isdir, images))
            )
            ledger = stack.enter_context(
                contextlib.closing(Ledger(output, record, casual=casual, overwrite=overwrite, inputs=images))
            )
        with reporting(FAILED):
            catalogue = stack.enter_context(Catalogue(images, output, prompts, pages))
            for problem in catalogue.problems():
                tally.error(problem)
            for remark in catalogue.warnings():
                print_line("warning", remark)
            console = Console(stderr=True)
            shown = console.is_terminal and len(catalogue) > 1
            columns = *Progress.get_default_columns(), MofNCompleteColumn()
            with Progress(
                *columns, console=console, transient=True, disable=not shown, redirect_stdout=os.isatty(1)
            ) as bar:
                task = bar.add_task("images", total=len(catalogue))

                def report(outcome: "Outcome", earlier: bool) -> None:
                    tally.add(outcome, earlier)
                    bar.advance(task)

                try:
                    written, others = runner.run(catalogue, settings, machine, ledger, report)
                except SettingError as error:
                    print_line("error", error)
                    raise typer.Exit(USAGE) from error
            if others and (isinstance(prompts, Path) or tally.errors) and not casual:
                count = f"{others} image{'s' * (others != 1)} that this run left out or could not use"
                print_line(
                    "warning", f"{output} still holds earlier results for {count}; --overwrite drops them"
                )
            for path in written:
                print_result(f"wrote {path}")
            if len(catalogue) > 1 and (shown or len(catalogue) >= _MANY):
                print_line("done", tally.summary())
    if tally.errors:
        raise typer.Exit(FAILED)


_MANY = 20  # images, from which on their lines are too many to take in


class _Tally:
    def __init__(self, output: Path) -> None:
        self._output, self.errors = output, 0
        self._counts: Counter[str] = Counter()
        self._first = self._last = 0.0

    def error(self, message: str) -> None:
        print_line("error", message)
        self.errors += 1

    def add(self, outcome: "Outcome", earlier: bool) -> None:
        for message in outcome.warnings:
            print_line("warning", message)
        for message in outcome.errors:
            self.error(message)
        kind = "failed" if outcome.summary is None else "done before" if earlier else "done"
        self._counts[kind] += 1
        if kind == "done":
            self._last = time.perf_counter()
            self._first = self._first or self._last
        if outcome.summary is not None:
            place = os.path.commonpath(list(outcome.files)) if outcome.files else None
            if place is not None and place.endswith("/metadata.csv"):
                place = os.path.dirname(place)
            where = "" if place is None else f" in {self._output / place}"
            print_result(f"{outcome.item.path}: {outcome.summary}{where}{' (done before)' * earlier}")

    def summary(self) -> str:
        text = ", ".join(f"{count} {kind}" for kind, count in self._counts.items())
        if self._last > self._first:
            rate = (self._counts["done"] - 1) / (self._last - self._first)
            text += f"; {rate:.1f} images a second after the first"
        return text
