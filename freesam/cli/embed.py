"""`freesam embed`."""

from pathlib import Path
from typing import Annotated

import typer

import freesam
from freesam.cli import job
from freesam.cli.console import DeviceOption, ModelOption, PrecisionOption

EXAMPLES = "freesam embed images/ -o embeddings --model vit_h"


def embed(
    images: Annotated[list[Path], typer.Argument(metavar="IMAGE|FOLDER", help="The images to embed.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="OUT", help="Each image goes to OUT/<stem>.safetensors.")
    ],
    model: ModelOption = "vit_b",
    precision: PrecisionOption = "int8",
    device: DeviceOption = None,
    bands: job.BandsOption = None,
    stretch: job.StretchOption = "auto",
    page: job.PageOption = None,
    max_pixels: job.MaxPixelsOption = None,
    workers: job.WorkersOption = None,
    ray: job.RayOption = None,
    overwrite: job.OverwriteOption = False,
) -> None:
    """Store each image's embedding, for freesam.load_embedding. Run it again to resume."""
    options = {"model": model, "precision": precision, "device": device, "overwrite": overwrite}
    reading = {"bands": job.split(bands), "page": job.parse_page(page), "max_pixels": max_pixels}
    job.run_job(
        freesam.embed, images, output, **options, **reading, stretch=stretch, workers=workers, ray=ray
    )
