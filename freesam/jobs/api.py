"""`freesam.segment`, `embed` and `write_masks`: a job over many images, with the command line's options."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from freesam.io.images import parse_stretch
from freesam.jobs import held, options, output_options, runner
from freesam.jobs.report import JobReport, Progress
from freesam.jobs.work import Job, JobPrompts, RunOptions, Settings
from freesam.models.family import Model

if TYPE_CHECKING:
    import numpy as np
    import torch
    from numpy.typing import ArrayLike
    from PIL import Image

PathLike = str | os.PathLike[str]
ClassNames = PathLike | Sequence[str] | Mapping[int, str]

_PHRASE_SCORE = 0.5  # the default `min_score` with `text`


def segment(
    images: "PathLike | Iterable[PathLike] | Mapping[str, np.ndarray | Image.Image]",
    output: PathLike,
    *,
    model: PathLike | Model | None = None,
    prompts: PathLike | None = None,
    prompts_format: str | None = None,
    box: "ArrayLike | None" = None,
    point: "ArrayLike | None" = None,
    text: str | Sequence[str] | None = None,
    format: str = "png",
    polygons: bool = False,
    overlay: bool | None = None,
    min_score: float | None = None,
    pred_iou_thresh: float | None = None,
    min_mask_region_area: int | None = None,
    keep_largest: bool = False,
    max_mask_area: float | None = None,
    simplify: float | None = None,
    class_names: ClassNames | None = None,
    val_fraction: float | None = None,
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
    text: a phrase or several, whose objects to find. `model` is then SAM 3's folder or Hugging Face id.
    class_names: a file of them, a list from category 0 on, or a mapping from category ids.
    progress: called after each image.
    generator: with no prompts, settings of the mask generator, such as `points_per_side`.

    The other arguments are the command's options. A bad one raises FreesamError, and nothing is written.
    A bad image or prompt is logged and counted, and the job goes on. The same call resumes a stopped job.
    """
    with options.checking():
        given = options.common_prompts(box, point)
        others = {"prompts": prompts, "box": box, "point": point, "tile": tile, "class_names": class_names}
        phrases = options.phrases(text, model, others | {"model_type": model_type} | generator)
        is_automatic = prompts is None and not given and not phrases
        if phrases and min_score is None:
            min_score = _PHRASE_SCORE
        cleaning = {"min_score": min_score, "keep_largest": keep_largest, "max_mask_area": max_mask_area}
        shared = {"pred_iou_thresh": pred_iou_thresh, "min_mask_region_area": min_mask_region_area}
        found = options.generator_settings(generator | shared if is_automatic else generator)
        options.require_one_source(prompts, given, found)
        options.refuse(
            (
                min_score is not None and prompts is None and not phrases,
                "--min-score needs --prompts with a detector's scores",
            ),
            (max_mask_area is not None and not is_automatic, "--max-mask-area is only for automatic masks"),
        )
        # The generator applies these itself, in place of any default.
        cleaning |= shared | dict.fromkeys(shared.keys() & found.keys(), 0) | {"simplify": simplify}
        size = options.model_size(model_type)
        source, loaded = options.model((size or "vit_b") if model is None else model, precision, device)
        settings = replace(
            output_options.settings(format, polygons, overlay, convert_to_rle, val_fraction, cleaning),
            model=source,
            precision=precision,
            bands=options.bands(bands),
            tile=options.whole("tile", tile, least=32),
            tile_overlap=options.tile_overlap(tile, tile_overlap),
            generator=found,
            stretch=parse_stretch(stretch),
            text=phrases,
        )
        run = _run_options(device, size, max_pixels, workers, ray)
        file = None if prompts is None else options.path("prompts", prompts)
        job = _job(images, output, settings, run, file or given or None, page, overwrite, loaded)
        format_of_file = options.prompts_format(prompts_format, file)
        job = replace(job, prompts_format=format_of_file, class_names=dict(enumerate(phrases)))
        job = output_options.with_class_names(job, class_names)
    return runner.run(job, progress)


def write_masks(
    masks: Mapping[Any, Iterable[Any]],
    output: PathLike,
    *,
    images: "Mapping[str, np.ndarray | Image.Image] | None" = None,
    format: str = "png",
    polygons: bool = False,
    overlay: bool | None = None,
    convert_to_rle: bool = False,
    min_mask_region_area: int | None = None,
    keep_largest: bool = False,
    simplify: float | None = None,
    class_names: ClassNames | None = None,
    val_fraction: float | None = None,
    bands: Sequence[int] | None = None,
    stretch: str | Sequence[float] = "auto",
    page: int | None = None,
    max_pixels: int | None = None,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> JobReport:
    """Write masks from any source into the folder `output`, as `freesam.segment` writes its own.

    masks: for each image's path, its masks. Each is an H x W bool array, or a record like the mask
        generator's, which may also have `id`, `category_id`, `category` and `score`.
    images: arrays or PIL images. The keys of `masks` are then their names.

    The other arguments are those of `freesam.segment`.
    """
    with options.checking():
        options.refuse(
            (not isinstance(masks, Mapping), "masks must map each image's path to its masks"),
            (page == "all", "an image's masks belong to one page: give its number"),
        )
        for name in masks:
            is_image = (
                not os.path.isdir(options.path("each image", name)) if images is None else name in images
            )
            options.refuse(
                (not is_image, f"{name} has masks, but is {'not in images' if images else 'a folder'}")
            )
        given = {os.path.abspath(name): held.masks_of(name, own) for name, own in masks.items()}
        options.refuse((len(given) < len(masks), "masks names one image in two ways"))
        cleaning = {
            "min_mask_region_area": min_mask_region_area,
            "keep_largest": keep_largest,
            "simplify": simplify,
        }
        settings = output_options.settings(format, polygons, overlay, convert_to_rle, val_fraction, cleaning)
        settings = replace(settings, model="", bands=options.bands(bands), stretch=parse_stretch(stretch))
        inputs = list(masks) if images is None else {name: images[name] for name in masks}
        run = _run_options(None, None, max_pixels, None, None)
        job = _job(inputs, output, settings, run, given, page, overwrite, None)
        job = output_options.with_class_names(job, class_names)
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
