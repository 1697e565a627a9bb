"""`freesam convert`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import freesam
from freesam.checkpoints.converted import read_header
from freesam.checkpoints.sources import identify, locate
from freesam.cli.console import FAILED, MODEL_SOURCES, USAGE, DeviceOption, reporting
from freesam.errors import FreesamError
from freesam.io.files import find_images, require_writable
from freesam.models.family import hub_ids

if TYPE_CHECKING:
    import numpy as np
    import torch

EXAMPLES = """
freesam convert vit_h -o vit_h_int8.safetensors
freesam convert tuned.pth -o tuned.safetensors --calibrate my-images/
"""
_MOST_IMAGES = 32  # time and memory grow with each one


def convert(
    source: Annotated[
        str,
        typer.Argument(metavar="SOURCE", help=MODEL_SOURCES),
    ],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The file to write.")],
    calibrate: Annotated[
        Path | None,
        typer.Option(
            metavar="FOLDER",
            help=f"Calibrate on up to {_MOST_IMAGES} of these images, with GPTQ rounding (slower).",
        ),
    ] = None,
    device: DeviceOption = None,
) -> None:
    """Write a checkpoint as one int8 file, and check its accuracy."""
    output = Path(os.path.expanduser(output))
    with reporting(USAGE):
        require_writable(output)
        if isinstance(local := identify(source, hub_ids()), Path):
            _require_apart(local, output, "the checkpoint to convert")
        if calibrate is not None and not calibrate.is_dir():
            raise FreesamError(f"--calibrate takes a folder of images, and {calibrate} is not a folder")
    with reporting(FAILED):
        images = None if calibrate is None else _calibration_images(calibrate, output)
    with reporting(USAGE):
        from freesam.loader import pick_device

        target = pick_device(device)
    with reporting(FAILED):
        checkpoint = locate(source, hub_ids())
        _require_apart(checkpoint, output, "the checkpoint to convert")
        _write(source, output, images, target)
        typer.echo(f"wrote {output} ({output.stat().st_size / 1e6:,.1f} MB)")
        if (channels := read_header(output).architecture.get("image_channels", 3)) not in (1, 3):
            typer.echo(f"not checked: the model takes {channels} channels, and the sample is RGB", err=True)
            return
        typer.echo("checking the file against the float model", err=True)
        report = freesam.check(freesam.load(output, device=target), reference=checkpoint)
    typer.echo(str(report))
    if not report.passed:
        raise typer.Exit(FAILED)


def _require_apart(given: Path, output: Path, role: str) -> None:
    if output.exists() and given.exists() and output.samefile(given):
        raise FreesamError(f"cannot write {output}: it is {role}")


def _calibration_images(folder: Path, output: Path) -> "list[np.ndarray]":
    paths = find_images([folder])
    for path in paths:
        _require_apart(path, output, "one of the calibration images")
    if len(paths) > _MOST_IMAGES:
        typer.echo(f"calibrating on {_MOST_IMAGES} of the {len(paths)} images, evenly spaced", err=True)
        paths = [paths[i * len(paths) // _MOST_IMAGES] for i in range(_MOST_IMAGES)]
    return [freesam.read_image(path) for path in paths]


def _write(source: str, output: Path, images: "list[np.ndarray] | None", device: "torch.device") -> None:
    from rich import progress
    from rich.console import Console

    from freesam.loader import convert_checkpoint, save

    columns = ("converting", progress.BarColumn(), progress.MofNCompleteColumn(), "blocks")
    with progress.Progress(*columns, progress.TimeElapsedColumn(), console=Console(stderr=True)) as bar:
        task = bar.add_task("", total=None)
        sam = convert_checkpoint(
            source,
            device=device,
            images=images,
            progress=lambda done, total: bar.update(task, completed=done, total=total),
        )
    save(sam, output)
