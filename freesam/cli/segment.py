"""`freesam segment`."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

import freesam
from freesam.cli import job
from freesam.cli.console import MODEL_SOURCES, DeviceOption, PrecisionOption
from freesam.cli.help import MODEL

EXAMPLES = """
freesam segment photo.jpg -o out --box 200,92,375,198
freesam segment images/ -o out --prompts detections.json --format coco
freesam segment images/ -o dataset --prompts detections.json --min-score 0.5 --format yolo-dataset
freesam segment scene.tif -o out --tile 1024 --format geojson
"""
_PROMPTS, _OUTPUT, _AMG = "Prompts", "Output", "For compatibility with segment-anything's amg.py"
_CLEANING = "Cleaning masks"
_automatic = partial(job.option, "Automatic masks (with no prompt)", "N")


def segment(
    context: typer.Context,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="OUT", help="The folder for the results.")
    ],
    images: Annotated[
        list[Path] | None, typer.Argument(metavar="IMAGE|FOLDER", help="The images to segment.")
    ] = None,
    point: Annotated[
        list[str] | None,
        job.option(
            _PROMPTS,
            "X,Y[,LABEL]",
            "A pixel on the object, or with label 0 on the background. All points together give one mask.",
        ),
    ] = None,
    box: Annotated[
        list[str] | None, job.option(_PROMPTS, "X0,Y0,X1,Y1", "A box around an object. Each gives one mask.")
    ] = None,
    text: Annotated[
        list[str] | None,
        job.option(
            _PROMPTS, "PHRASE", "Find every object that this phrase describes. --model must be SAM 3."
        ),
    ] = None,
    prompts: Annotated[
        Path | None,
        job.option(_PROMPTS, "FILE", "A file or folder of each image's prompts, such as COCO, YOLO or CSV."),
    ] = None,
    prompts_format: Annotated[
        str | None,
        job.option(
            _PROMPTS, "NAME", "The format of --prompts, such as coco or yolo-pose. By default it is detected."
        ),
    ] = None,
    format: Annotated[
        str, job.option(_OUTPUT, "NAME", "png, coco, yolo, yolo-dataset, labels or geojson.")
    ] = "png",
    polygons: Annotated[
        bool, typer.Option("--polygons", help="For coco: write polygons, not RLE.", rich_help_panel=_OUTPUT)
    ] = False,
    overlay: Annotated[
        bool | None,
        typer.Option(
            help="For png: also draw the masks on the image. On by default, except with --input.",
            rich_help_panel=_OUTPUT,
        ),
    ] = None,
    class_names: Annotated[
        str | None,
        job.option(
            _OUTPUT, "FILE|A,B,...", "Names for category ids: a list from id 0, or a text, YAML or COCO file."
        ),
    ] = None,
    val_fraction: Annotated[
        float | None,
        job.option(
            _OUTPUT, "F", "For yolo-dataset: the share for validation, if the input has no splits (0.2)."
        ),
    ] = None,
    min_score: Annotated[
        float | None,
        job.option(_CLEANING, "S", "Leave out detections that score below this (0, or 0.5 for --text)."),
    ] = None,
    pred_iou_thresh: Annotated[
        float | None,
        job.option(_CLEANING, "N", "The minimum predicted IoU (0, or 0.88 for automatic masks)."),
    ] = None,
    min_mask_region_area: Annotated[
        int | None,
        job.option(
            _CLEANING, "N", "Remove holes and islands of fewer pixels than this (0, or 100 for yolo-dataset)."
        ),
    ] = None,
    keep_largest: Annotated[
        bool,
        typer.Option(
            "--keep-largest", help="Keep only each mask's largest piece.", rich_help_panel=_CLEANING
        ),
    ] = False,
    simplify: Annotated[
        float | None,
        job.option(
            _CLEANING,
            "PIXELS",
            "Let polygons stray this far, to have fewer corners (0, or 0.75 for yolo-dataset).",
        ),
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(
            "--model",
            "--checkpoint",
            metavar="SOURCE",
            help=f"{MODEL_SOURCES} The default is vit_b.",
            rich_help_panel=MODEL,
        ),
    ] = None,
    precision: PrecisionOption = "int8",
    device: DeviceOption = None,
    tile: Annotated[
        int | None, job.option(job.READING, "PIXELS", "Segment larger images in tiles of this size.", min=32)
    ] = None,
    tile_overlap: Annotated[
        int | None,
        job.option(
            job.READING, "PIXELS", "How far tiles overlap. The default is a quarter of a tile.", min=0
        ),
    ] = None,
    bands: job.BandsOption = None,
    stretch: job.StretchOption = "auto",
    page: job.PageOption = None,
    max_pixels: job.MaxPixelsOption = None,
    points_per_side: Annotated[int | None, _automatic("Prompt with a grid of N x N points (32).")] = None,
    points_per_batch: Annotated[int | None, _automatic("Lower this to use less memory (64).")] = None,
    stability_score_thresh: Annotated[float | None, _automatic("The minimum stability score (0.95).")] = None,
    stability_score_offset: Annotated[
        float | None, _automatic("Shift the logits by this much to measure stability (1).")
    ] = None,
    box_nms_thresh: Annotated[
        float | None, _automatic("Masks whose boxes have a higher IoU are duplicates (0.7).")
    ] = None,
    crop_n_layers: Annotated[
        int | None, _automatic("Repeat on this many layers of smaller crops (0).")
    ] = None,
    crop_nms_thresh: Annotated[
        float | None, _automatic("Like --box-nms-thresh, for masks from different crops (0.7).")
    ] = None,
    crop_overlap_ratio: Annotated[
        float | None, _automatic("The fraction by which crops overlap (0.34).")
    ] = None,
    crop_n_points_downscale_factor: Annotated[
        int | None, _automatic("Divide the points per side by this factor on each crop layer (1).")
    ] = None,
    max_mask_area: Annotated[
        float | None,
        _automatic("Leave out masks of more pixels than this. Below 1, it is a fraction of the image."),
    ] = None,
    workers: job.WorkersOption = None,
    ray: job.RayOption = None,
    overwrite: job.OverwriteOption = False,
    input: Annotated[Path | None, job.option(_AMG, "PATH", "An image or a folder.")] = None,
    model_type: Annotated[str | None, job.option(_AMG, "TYPE", "default, vit_h, vit_l or vit_b.")] = None,
    convert_to_rle: Annotated[
        bool,
        typer.Option("--convert-to-rle", help="Write OUT/<stem>.json, not PNG files.", rich_help_panel=_AMG),
    ] = False,
) -> None:
    """Turn points and boxes into masks. With no prompt, find every object. Run it again to resume."""
    options = {
        name: value for name, value in context.params.items() if name not in ("images", "output", "input")
    }
    options |= {
        "point": [one.split(",") for one in point] if point else None,
        "box": [one.split(",") for one in box] if box else None,
        "text": text or None,
        "overlay": False if input and overlay is None else overlay,
        "bands": job.split(bands),
        "page": job.parse_page(page),
    }
    job.run_job(freesam.segment, [*(images or []), *([input] if input else [])], output, **options)
