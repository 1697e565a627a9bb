"""`freesam.segment` and `freesam.embed`: a job over many images, with the command line's options."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from freesam.io.images import parse_stretch
from freesam.jobs import options, runner
from freesam.jobs.report import JobReport, Progress
from freesam.jobs.work import Job, JobPrompts, RunOptions, Settings
from freesam.models.family import Model

if TYPE_CHECKING:
    import numpy as np
    import torch
    from numpy.typing import ArrayLike
    from PIL import Image

PathLike = str | os.PathLike[str]


def segment(
    images: "PathLike | Iterable[PathLike] | Mapping[str, np.ndarray | Image.Image]",
    output: PathLike,
    *,
    model: PathLike | Model | None = None,
    prompts: PathLike | None = None,
    prompts_format: str | None = None,
    box: "ArrayLike | None" = None,
    point: "ArrayLike | None" = None,
    format: str = "png",
    polygons: bool = False,
    overlay: bool | None = None,
    precision: str = "int8",
    device: "str | torch.device | None" = None,
    tile: int | None = None,
    tile_overlap: int | None = None,
    bands: Sequence[int] | None = None,
    stretch: str | Sequence[float] = "auto",
    page: int | str | None = None,
    max_pixels: int | None = None,
    workers: int | None = None,
    ray: str | None = None,
    overwrite: bool = False,
    model_type: str | None = None,
    convert_to_rle: bool = False,
    progress: Progress | None = None,
    **generator: float | None,
) -> JobReport:
    """Write masks for many images into the folder `output`, as `freesam segment` does.

    images: files and folders, or a mapping from names to arrays or PIL images.
    model: what `freesam.load` takes (by default `vit_b`), or a loaded model.
    prompts: a file of each image's own prompts.
    box, point: one or several, for every image: (X0, Y0, X1, Y1), and (X, Y) or (X, Y, LABEL).
    progress: called after each image.
    generator: with no prompts, settings of the mask generator, such as `points_per_side`.

    The other arguments are the command's options. A bad one raises FreesamError, and nothing is written.
    A bad image or prompt is logged and counted, and the job goes on. The same call resumes a stopped job.
    """
    with options.checking():
        given, found = options.common_prompts(box, point), options.generator_settings(generator)
        options.require_one_source(prompts, given, found)
        size = options.model_size(model_type)
        source, loaded = options.model((size or "vit_b") if model is None else model, precision, device)
        settings = Settings(
            options.output_format(format, polygons, overlay, convert_to_rle),
            source,
            precision,
            bool(polygons),
            overlay=format == "png" and not convert_to_rle and (overlay is None or bool(overlay)),
            bands=options.bands(bands),
            tile=options.whole("tile", tile, least=32),
            tile_overlap=options.tile_overlap(tile, tile_overlap),
            generator=found,
            stretch=parse_stretch(stretch),
        )
        run = _run_options(device, size, max_pixels, workers, ray)
        file = None if prompts is None else options.path("prompts", prompts)
        job = _job(images, output, settings, run, file or given or None, page, overwrite, loaded)
        job = replace(job, prompts_format=options.prompts_format(prompts_format, file))
    return runner.run(job, progress)


def embed(
    images: "PathLike | Iterable[PathLike] | Mapping[str, np.ndarray | Image.Image]",
    output: PathLike,
    *,
    model: PathLike | Model = "vit_b",
    precision: str = "int8",
    device: "str | torch.device | None" = None,
    bands: Sequence[int] | None = None,
    stretch: str | Sequence[float] = "auto",
    page: int | str | None = None,
    max_pixels: int | None = None,
    workers: int | None = None,
    ray: str | None = None,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> JobReport:
    """Write each image's embedding to `output/<name>.safetensors`, for `freesam.load_embedding`.

    The arguments are those of `freesam.segment`.
    """
    with options.checking():
        source, loaded = options.model(model, precision, device)
        settings = Settings(
            "embedding", source, precision, bands=options.bands(bands), stretch=parse_stretch(stretch)
        )
        run = _run_options(device, None, max_pixels, workers, ray)
        job = _job(images, output, settings, run, None, page, overwrite, loaded)
    return runner.run(job, progress)


def _run_options(
    device: object, size: str | None, max_pixels: object, workers: object, ray: str | None
) -> RunOptions:
    limits = options.whole("max_pixels", max_pixels), options.whole("workers", workers)
    return RunOptions(None if device is None else str(device), size, *limits, ray)


def _job(
    images: object,
    output: PathLike,
    settings: Settings,
    run: RunOptions,
    prompts: JobPrompts,
    page: int | str | None,
    overwrite: bool,
    loaded: Model,
) -> Job:
    inputs, folder = options.images(images), options.output_folder(output)
    job = Job(inputs, folder, settings, run, prompts, options.page(page), bool(overwrite), loaded)
    options.require_consistent(job)
    return job
