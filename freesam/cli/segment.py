"""`freesam segment`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from freesam.cli import job
from freesam.cli.console import USAGE, DeviceOption, PrecisionOption, reporting
from freesam.errors import FreesamError

_FORMATS = ("png", "coco", "yolo", "labels")
_MODEL_TYPES = {"default": "vit_h", "vit_h": "vit_h", "vit_l": "vit_l", "vit_b": "vit_b"}


def _generator(text: str) -> Any:
    return typer.Option(metavar="N", help=f"With no prompt: {text}.")


def segment(
    context: typer.Context,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="OUT", help="The folder for the results.")
    ],
    images: Annotated[
        list[Path] | None, typer.Argument(metavar="IMAGE|FOLDER...", help="What to segment.")
    ] = None,
    point: Annotated[
        list[str] | None,
        typer.Option(
            metavar="X,Y[,LABEL]",
            help="A pixel on the object, or with label 0 off it. All the points together give one mask.",
        ),
    ] = None,
    box: Annotated[
        list[str] | None,
        typer.Option(metavar="X0,Y0,X1,Y1", help="A box around an object. Each box gives one mask."),
    ] = None,
    prompts: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Each image's own prompts: COCO, a YOLO label folder, CSV or JSON Lines."
        ),
    ] = None,
    format: Annotated[str, typer.Option(metavar="F", help="png, coco, yolo or labels.")] = "png",
    polygons: Annotated[bool, typer.Option("--polygons", help="In coco: polygons, not run lengths.")] = False,
    overlay: Annotated[
        bool | None,
        typer.Option(help="In png: a picture of the masks. On by default, unless --input is used."),
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(
            "--model",
            "--checkpoint",
            metavar="SOURCE",
            help="vit_b (the default), vit_l, vit_h, a Hugging Face id, a folder or a checkpoint.",
        ),
    ] = None,
    precision: PrecisionOption = "int8",
    device: DeviceOption = None,
    tile: Annotated[
        int | None,
        typer.Option(metavar="PIXELS", min=32, help="Work on a larger image in tiles of this side."),
    ] = None,
    tile_overlap: Annotated[
        int | None, typer.Option(metavar="PIXELS", min=0, help="By default a quarter of a tile.")
    ] = None,
    bands: job.BandsOption = None,
    page: job.PageOption = None,
    max_pixels: job.MaxPixelsOption = None,
    workers: job.WorkersOption = None,
    ray: job.RayOption = None,
    overwrite: job.OverwriteOption = False,
    input: Annotated[
        Path | None, typer.Option(metavar="PATH", help="As in amg.py: an image or a folder.")
    ] = None,
    model_type: Annotated[
        str | None, typer.Option(metavar="TYPE", help="As in amg.py: default, vit_h, vit_l or vit_b.")
    ] = None,
    convert_to_rle: Annotated[
        bool,
        typer.Option("--convert-to-rle", help="As in amg.py: OUT/<stem>.json in place of the PNG files."),
    ] = False,
    points_per_side: Annotated[int | None, _generator("the side of the grid of points (32)")] = None,
    points_per_batch: Annotated[int | None, _generator("bounds the decoder's memory (64)")] = None,
    pred_iou_thresh: Annotated[float | None, _generator("the least predicted IoU (0.88)")] = None,
    stability_score_thresh: Annotated[float | None, _generator("the least stability (0.95)")] = None,
    stability_score_offset: Annotated[float | None, _generator("the shift that tests stability (1)")] = None,
    box_nms_thresh: Annotated[float | None, _generator("the box IoU of a duplicate (0.7)")] = None,
    crop_n_layers: Annotated[int | None, _generator("layers of smaller crops (0)")] = None,
    crop_nms_thresh: Annotated[
        float | None, _generator("the box IoU of a duplicate across crops (0.7)")
    ] = None,
    crop_overlap_ratio: Annotated[float | None, _generator("how much crops overlap (0.34)")] = None,
    crop_n_points_downscale_factor: Annotated[int | None, _generator("thins each layer's grid (1)")] = None,
    min_mask_region_area: Annotated[int | None, _generator("drop smaller holes and islands (0)")] = None,
) -> None:
    """Turn points and boxes into masks. With no prompt, find every object. Run it again to resume."""
    from freesam.cli.prompts import parse_prompts
    from freesam.jobs.work import Machine, Settings

    of_generator = (option.name for option in context.command.params if _is_generators(option))
    generator = {
        name: context.params[name] for name in of_generator if name and context.params[name] is not None
    }
    inputs = [*(images or []), *([input] if input else [])]
    with reporting(USAGE):
        given = parse_prompts(point or [], box or [])
        for mistake, message in (
            (not inputs, "name an image or a folder to segment"),
            (given and prompts, "give either --prompts, or --point and --box"),
            (format not in _FORMATS, f"unknown format {format!r}: use {', '.join(_FORMATS)}"),
            (polygons and format != "coco", "--polygons needs --format coco"),
            (convert_to_rle and format != "png", "give either --convert-to-rle or --format"),
            (overlay and (format != "png" or convert_to_rle), "--overlay needs --format png"),
            (
                generator and (given or prompts),
                f"--{_first(generator)} is for finding every object, with no prompt",
            ),
            (
                tile_overlap is not None and tile_overlap * 2 > (tile or -1),
                "--tile-overlap needs a --tile twice as large",
            ),
            (model_type not in (None, *_MODEL_TYPES), f"--model-type takes {', '.join(_MODEL_TYPES)}"),
        ):
            if mistake:
                raise FreesamError(message)
        size = _MODEL_TYPES.get(model_type or "")
        settings = Settings(
            "rle" if convert_to_rle else format,
            model if model is not None else size or "vit_b",
            precision,
            polygons,
            overlay=format == "png"
            and not convert_to_rle
            and (input is None if overlay is None else overlay),
            bands=job.parse_bands(bands),
            tile=tile,
            tile_overlap=tile // 4 if tile and tile_overlap is None else tile_overlap,
            generator=generator,
        )
    machine = Machine(device, size, max_pixels, workers, ray)
    job.run_job(
        inputs, output, settings, machine, prompts=prompts or given or None, page=page, overwrite=overwrite
    )


def _is_generators(option: Any) -> bool:
    return (getattr(option, "help", None) or "").startswith("With no prompt")


def _first(names: dict[str, Any]) -> str:
    return next(iter(names), "").replace("_", "-")
