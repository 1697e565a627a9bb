"""`freesam track`."""

from pathlib import Path
from typing import Annotated

import typer

import freesam
from freesam.cli import job
from freesam.cli.console import DeviceOption, PrecisionOption
from freesam.cli.help import MODEL

EXAMPLES = """
freesam track clip.mp4 -o out --box 300,0,500,400
freesam track frames/ -o out --mask first.png
freesam track videos/ -o out --prompts prompts.json --format coco --workers 4
"""
_PROMPTS, _OUTPUT = "Prompts (for the first frame, except --prompts)", "Output"
_MODELS = (
    "sam2.1_hiera_tiny (or _small, _base_plus, _large), a Hugging Face id, a folder or a checkpoint file."
)


def track(
    context: typer.Context,
    videos: Annotated[
        list[Path],
        typer.Argument(metavar="VIDEO|FOLDER", help="Video files, folders of frames, or folders of either."),
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="OUT", help="Each video's results go to OUT/<name>/.")
    ],
    box: Annotated[
        list[str] | None,
        job.option(_PROMPTS, "X0,Y0,X1,Y1", "A box around an object. Objects are numbered from 1."),
    ] = None,
    point: Annotated[
        list[str] | None,
        job.option(
            _PROMPTS,
            "X,Y[,LABEL]",
            "A pixel on the object, or with label 0 on the background. All points together give one object.",
        ),
    ] = None,
    mask: Annotated[
        Path | None,
        job.option(
            _PROMPTS, "FILE", "An image whose values number the objects. 0 and 255 alone is object 1."
        ),
    ] = None,
    prompts: Annotated[
        Path | None, job.option(_PROMPTS, "FILE", "A JSON file of prompts for any video and frame.")
    ] = None,
    format: Annotated[str, job.option(_OUTPUT, "NAME", "davis (palette PNGs), coco or yolo.")] = "davis",
    overlay: Annotated[
        bool, typer.Option(help="Also draw the masks on the video, in overlay.mp4.", rich_help_panel=_OUTPUT)
    ] = True,
    model: Annotated[str, job.option(MODEL, "SOURCE", _MODELS)] = "sam2.1_hiera_base_plus",
    precision: PrecisionOption = "int8",
    device: DeviceOption = None,
    workers: job.WorkersOption = None,
    ray: job.RayOption = None,
    overwrite: job.OverwriteOption = False,
) -> None:
    """Follow objects through videos, from a box, points or a mask. Run it again to resume."""
    options = {name: value for name, value in context.params.items() if name not in ("videos", "output")}
    options |= {
        "point": [text.split(",") for text in point] if point else None,
        "box": [text.split(",") for text in box] if box else None,
    }
    job.run_job(freesam.track, videos, output, **options)
