"""What `segment`, `embed` and `track` share: their options for many images, and showing a job as it runs."""

import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from freesam.cli.console import FAILED, print_line, print_result, reporting

if TYPE_CHECKING:
    from rich.progress import Progress, TaskID

    from freesam.jobs.report import ImageResult, JobReport

READING, CLUSTER = "Reading images", "Several GPUs and machines"
_MANY = 20  # from this many images on, also print a summary when there is no terminal


def option(group: str, metavar: str, text: str, **limits: Any) -> Any:
    return typer.Option(metavar=metavar, help=text, rich_help_panel=group, **limits)


BandsOption = Annotated[
    str | None, option(READING, "R,G,B", "The bands to use, numbered from 1: three, or one for greyscale.")
]
StretchOption = Annotated[
    str,
    option(
        READING,
        "RANGE",
        "Which samples of a deep image become black and white: auto, minmax, P1,P2% or LOW,HIGH.",
    ),
]
PageOption = Annotated[
    str | None, option(READING, "N|all", "The page of a multi-page file, numbered from 1.")
]
MaxPixelsOption = Annotated[
    int | None, option(READING, "N", "Skip images with more pixels than this.", min=1)
]
WorkersOption = Annotated[
    int | None, option(CLUSTER, "N", "Run N copies of the model on Ray, usually one per GPU.", min=1)
]
RayOption = Annotated[str | None, option(CLUSTER, "ADDRESS", "Run on the Ray cluster at this address.")]
OverwriteOption = Annotated[
    bool,
    typer.Option("--overwrite", help="Delete an earlier job's unchanged results in OUT, and start again."),
]


def split(text: str | None) -> list[str] | None:
    return None if text is None else text.split(",")


def parse_page(text: str | None) -> int | str | None:
    return int(text) if text is not None and text.isdecimal() else text


def run_job(function: Callable[..., "JobReport"], inputs: list[Path], output: Path, **options: Any) -> None:
    """Call a job's function, with a line for each image or video and a progress bar."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    console, columns = Console(stderr=True), (*Progress.get_default_columns(), MofNCompleteColumn())
    hidden = not console.is_terminal
    bar = Progress(*columns, console=console, transient=True, disable=hidden, redirect_stdout=os.isatty(1))
    with reporting(FAILED), bar:
        of_videos = function.__name__ == "track"
        display = _Display(bar, "videos" if of_videos else "images")
        if of_videos:
            options["frame_progress"] = display.show_frame
        report = function(inputs, output, progress=display.show, **options)
    for path in report.files:
        print_result(f"wrote {path}")
    if report.total >= (_MANY if hidden else 2):
        print_line("done", display.summary(report))
    if report.errors:
        raise typer.Exit(FAILED)


class _Display:
    def __init__(self, bar: "Progress", unit: str) -> None:
        self._bar, self._unit, self._task = bar, unit, bar.add_task(unit, visible=False)
        self._frames: TaskID | None = None  # the bar of the video under way
        self._first = self._last = 0.0

    def show_frame(self, video: str, done: int, total: int | None) -> None:
        if self._frames is None:
            self._frames = self._bar.add_task("frames", total=total)
        self._bar.update(self._frames, completed=done)

    def show(self, result: "ImageResult", report: "JobReport") -> None:
        if self._frames is not None:
            self._bar.remove_task(self._frames)
            self._frames = None
        self._bar.update(self._task, total=report.total, advance=1, visible=report.total > 1)
        if result.status == "done":
            self._last = time.perf_counter()
            self._first = self._first or self._last
        if result.status != "failed":
            where = "" if result.place is None else f" in {result.place}"
            print_result(
                f"{result.image}: {result.summary}{where}{' (done before)' * (result.status == 'skipped')}"
            )

    def summary(self, report: "JobReport") -> str:
        counts = {"done": report.done, "done before": report.skipped, "failed": report.failed}
        text = ", ".join(f"{count} {kind}" for kind, count in counts.items() if count)
        if self._last > self._first and self._unit == "images":
            rate = (report.done - 1) / (self._last - self._first)
            text += f"; {rate:.1f} images per second after the first"
        return text
