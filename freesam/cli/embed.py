"""`freesam embed`."""

from pathlib import Path
from typing import Annotated

import typer

import freesam
from freesam.checkpoints.sources import identify
from freesam.cli.console import (
    FAILED,
    USAGE,
    DeviceOption,
    ModelOption,
    PrecisionOption,
    print_error,
    reporting,
)
from freesam.cli.start import load_predictor, require_folder
from freesam.errors import FreesamError
from freesam.io.files import find_images, output_names


def embed(
    images: Annotated[list[Path], typer.Argument(metavar="IMAGE|FOLDER", help="What to embed.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="OUT", help="Each image goes to OUT/<stem>.safetensors.")
    ],
    model: ModelOption = "vit_b",
    precision: PrecisionOption = "int8",
    device: DeviceOption = None,
) -> None:
    """Store each image's embedding, for freesam.load_embedding."""
    with reporting(USAGE):
        identify(model)
        require_folder(output)
    with reporting(FAILED):
        paths = find_images(images)
        predictor = None
        done = 0
        for path, name in zip(paths, output_names(paths), strict=True):
            target = output / f"{name}.safetensors"
            try:
                image = freesam.read_image(path)
            except FreesamError as error:
                print_error(error)
                continue
            # Loaded only now, so that a mistake in the input is reported without the wait.
            predictor = predictor or load_predictor(model, precision, device)
            try:
                predictor.set_image(image)
                output.mkdir(parents=True, exist_ok=True)
                freesam.save_embedding(predictor, target)
            except FreesamError as error:
                print_error(FreesamError(f"{path}: {error}"))
                continue
            typer.echo(f"{path}: embedding in {target}")
            done += 1
    if done < len(paths):
        raise typer.Exit(FAILED)
