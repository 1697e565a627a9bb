"""What a job reports to its caller: after each image, and at the end."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from freesam.jobs.work import Outcome, Video

log = logging.getLogger("freesam.jobs")


@dataclass
class JobReport:
    """What `freesam.segment`, `freesam.embed` and `freesam.track` return."""

    total: int = 0  # images or videos in the job; each page counts as one
    done: int = 0  # by this run
    skipped: int = 0  # because an earlier run had done them
    failed: int = 0
    errors: list[str] = field(default_factory=list)  # a line for each image or prompt that could not be used
    files: list[Path] = field(default_factory=list)  # that belong to the whole job, such as annotations.json


@dataclass(frozen=True)
class ImageResult:
    """The result for one image, or for one video."""

    image: str  # its path, or its name
    status: str  # done, skipped or failed
    summary: str | None  # such as "3 masks"
    place: Path | None  # the file or folder that this run wrote for it


Progress = Callable[[ImageResult, JobReport], object]
FrameProgress = Callable[[str, int, int | None], object]  # a video's path, its frames so far, and their total


def note_error(report: JobReport, message: str) -> None:
    report.errors.append(message)
    log.error("%s", message)


def note_outcome(report: JobReport, outcome: Outcome, output: Path, *, earlier: bool) -> ImageResult:
    for message in outcome.warnings:
        log.warning("%s", message)
    for message in outcome.errors:
        note_error(report, message)
    status = "failed" if outcome.summary is None else "skipped" if earlier else "done"
    setattr(report, status, getattr(report, status) + 1)
    files = [name.removesuffix("/metadata.csv") for name in outcome.files]
    files = [outcome.item.name] if files and isinstance(outcome.item, Video) else files
    files = files[-1:] if outcome.item.split else files
    place = output / os.path.commonpath(files) if files else None
    return ImageResult(str(outcome.item.path), status, outcome.summary, place)
