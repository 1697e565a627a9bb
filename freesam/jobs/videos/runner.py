"""Runs a job over videos, on the ledger and the cluster that jobs over images use."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cache
from pathlib import Path

from freesam.io.prompts.tracks import FramePrompt
from freesam.jobs import runner
from freesam.jobs.ledger import Ledger
from freesam.jobs.options import checking
from freesam.jobs.records import checksum_of
from freesam.jobs.report import FrameProgress, JobReport, Progress, note_outcome
from freesam.jobs.sources import files_of
from freesam.jobs.videos.engine import VideoEngine
from freesam.jobs.videos.listing import list_videos
from freesam.jobs.videos.prompts import with_prompts
from freesam.jobs.videos.writer import first_files
from freesam.jobs.work import Item, Job, Outcome, TrackSettings, Video


def run(
    job: Job, prompts: list[FramePrompt], progress: Progress | None, frame_progress: FrameProgress | None
) -> JobReport:
    settings = job.settings
    assert isinstance(job.inputs, list) and isinstance(settings, TrackSettings)
    report = JobReport()
    listed = list_videos(job.inputs, job.output, report)
    videos = with_prompts(listed, prompts, report)
    report.total = len(videos)

    def notify(outcome: Outcome, earlier: bool) -> None:
        result = note_outcome(report, outcome, job.output, earlier=earlier)
        if progress is not None:
            progress(result, report)

    with ExitStack() as stack:
        with checking():
            videos = _with_recipes(job, videos)
            # No file covers several videos, so the settings are part of each one's stamp, not of the claim.
            ledger = Ledger(job.output, {"format": "tracks"}, replace_existing=False, overwrite=job.overwrite)
        stack.callback(ledger.close)
        ledger.guard.list_inputs = lambda: _input_files(job, listed, prompts)
        ledger.claim.lock()
        shutil.rmtree(settings.staging, ignore_errors=True)  # what a killed job left
        os.mkdir(settings.staging)
        stack.callback(shutil.rmtree, settings.staging, ignore_errors=True)

        def with_room(items: Iterable[Item]) -> Iterator[Item]:
            for item in items:
                if refusal := ledger.foresee(item, [f"{item.name}/{name}" for name in first_files(settings)]):
                    notify(refusal, False)
                else:
                    yield item

        engine = VideoEngine(settings, job.options, job.model, frame_progress)
        items = with_room(runner.remaining(job, videos, ledger, notify))
        for outcome in stack.enter_context(closing(runner.outcomes(job, items, ledger, engine))):
            notify(outcome, False)
    return report


def _with_recipes(job: Job, videos: list[Video]) -> list[Video]:
    settings, checksum = job.settings, cache(_checksum)
    how = (
        runner.model_identity(settings.model, job.model),
        settings.precision,
        settings.format,
        settings.overlay,
    )

    def facts(one: FramePrompt) -> object:
        prompt, mask = one.prompt, one.mask and checksum(one.mask)
        return one.frame, prompt.id, prompt.box, prompt.points, prompt.category_id, prompt.category, mask

    recipes = (json.dumps([how, *map(facts, video.frame_prompts)]) for video in videos)
    return [replace(video, recipe=recipe) for video, recipe in zip(videos, recipes, strict=True)]


def _checksum(mask: Path) -> str | None:
    """Reading a missing mask will report it."""
    return checksum_of(mask) if os.path.isfile(mask) and os.access(mask, os.R_OK) else None


def _input_files(job: Job, videos: list[Video], prompts: list[FramePrompt]) -> Iterator[Path]:
    for video in videos:
        yield from files_of(video.path)
    yield from (one.mask for one in prompts if one.mask is not None)
    if isinstance(job.prompts, Path):
        yield job.prompts
