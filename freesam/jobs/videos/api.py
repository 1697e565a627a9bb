"""`freesam.track`: a job over videos, with the command line's options."""

import os
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING

from freesam.errors import FreesamError
from freesam.io.prompts.tracks import FramePrompt, read_frame_prompts
from freesam.io.video.stream import require_pyav
from freesam.jobs import options
from freesam.jobs.api import PathLike
from freesam.jobs.records import FOLDER
from freesam.jobs.report import FrameProgress, JobReport, Progress
from freesam.jobs.videos import runner
from freesam.jobs.work import Job, RunOptions, TrackSettings
from freesam.masks.records import Prompt
from freesam.models.family import Model

if TYPE_CHECKING:
    import torch
    from numpy.typing import ArrayLike

FORMATS = ("davis", "coco", "yolo")


def track(
    videos: PathLike | Iterable[PathLike],
    output: PathLike,
    *,
    model: PathLike | Model = "sam2.1_hiera_base_plus",
    box: "ArrayLike | None" = None,
    point: "ArrayLike | None" = None,
    mask: PathLike | None = None,
    prompts: PathLike | None = None,
    format: str = "davis",
    overlay: bool = True,
    precision: str = "int8",
    device: "str | torch.device | None" = None,
    workers: int | None = None,
    ray: str | None = None,
    overwrite: bool = False,
    progress: Progress | None = None,
    frame_progress: FrameProgress | None = None,
) -> JobReport:
    """Track objects through videos, and write their masks into the folder `output`, as `freesam track` does.

    videos: video files, folders of frames, and folders of either.
    box, point, mask: the objects on the first frame of every video. `mask` is an image file.
    prompts: a file of prompts for any video and frame.
    progress: called after each video.
    frame_progress: called after each frame with the video's path, the frames done, and their total or None.

    The other arguments are the command's options. A bad one raises FreesamError before any tracking.
    A bad video is logged and counted, and the job goes on. The same call resumes a stopped job.
    """
    with options.checking():
        if not (inputs := options.paths("each video", videos)):
            raise FreesamError("name a video, or a folder of frames or videos")
        if sum([box is not None or point is not None, mask is not None, prompts is not None]) != 1:
            raise FreesamError("say what to track with one of: --box and --point, --mask, or --prompts")
        common = options.common_prompts(box, point, otherwise="give at least one")
        given = [FramePrompt(replace(prompt, id=number)) for number, prompt in enumerate(common, 1)]
        if mask is not None:
            given = [FramePrompt(Prompt(), mask=options.path("mask", mask))]
        if format not in FORMATS:
            raise FreesamError(f"unknown format {format!r}: use {', '.join(FORMATS)}")
        if overlay:
            require_pyav("overlay.mp4, which --no-overlay leaves out,")
        source, loaded = options.model(model, precision, device)
        folder = options.output_folder(output)
        staging = os.path.abspath(folder / FOLDER / "staging")
        settings = TrackSettings(format, source, precision, overlay=bool(overlay), staging=staging)
        count = options.whole("workers", workers)
        run = RunOptions(None if device is None else str(device), workers=count, ray=ray)
        file = None if prompts is None else options.path("prompts", prompts)
        job = Job(inputs, folder, settings, run, file, None, bool(overwrite), loaded)
        options.require_consistent(job)
    return runner.run(job, read_frame_prompts(file) if file else given, progress, frame_progress)
