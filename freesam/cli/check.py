"""`freesam check`."""

import json
from pathlib import Path
from typing import Annotated

import typer

import freesam
from freesam.checkpoints.sources import identify
from freesam.cli.console import FAILED, USAGE, DeviceOption, ModelOption, reporting
from freesam.io.files import find_images


def check(
    images: Annotated[
        list[Path] | None,
        typer.Argument(metavar="IMAGE|FOLDER", help="What to test on. By default a built-in photograph."),
    ] = None,
    model: ModelOption = "vit_b",
    device: DeviceOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
) -> None:
    """Test whether int8 keeps the float model's masks."""
    with reporting(USAGE):
        identify(model)
    with reporting(FAILED):
        paths = find_images(images or [])
        for path in paths:  # an unreadable one is better found now than after minutes of work
            freesam.read_image(path)
    with reporting(USAGE):
        from freesam.loader import pick_device

        target = pick_device(device)
    with reporting(FAILED):
        report = freesam.check(freesam.load(model, device=target), paths or None)
    typer.echo(json.dumps(report.to_dict(), indent=2) if as_json else str(report))
    if not report.passed:
        raise typer.Exit(FAILED)
