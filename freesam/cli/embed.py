"""`freesam embed`."""

from pathlib import Path
from typing import Annotated

import typer

from freesam.cli import job
from freesam.cli.console import USAGE, DeviceOption, ModelOption, PrecisionOption, reporting


def embed(
    images: Annotated[list[Path], typer.Argument(metavar="IMAGE|FOLDER", help="What to embed.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="OUT", help="Each image goes to OUT/<stem>.safetensors.")
    ],
    model: ModelOption = "vit_b",
    precision: PrecisionOption = "int8",
    device: DeviceOption = None,
    bands: job.BandsOption = None,
    page: job.PageOption = None,
    max_pixels: job.MaxPixelsOption = None,
    workers: job.WorkersOption = None,
    ray: job.RayOption = None,
    overwrite: job.OverwriteOption = False,
) -> None:
    """Store each image's embedding, for freesam.load_embedding. Run it again to resume."""
    from freesam.jobs.work import Machine, Settings

    with reporting(USAGE):
        settings = Settings("embedding", model, precision, bands=job.parse_bands(bands))
    machine = Machine(device, max_pixels=max_pixels, workers=workers, ray=ray)
    job.run_job(images, output, settings, machine, page=page, overwrite=overwrite)
