"""`freesam segment`."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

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
from freesam.cli.prompts import Prompts
from freesam.cli.start import load_predictor, require_folder
from freesam.errors import FreesamError
from freesam.io.files import find_images, output_names

if TYPE_CHECKING:
    import numpy as np

    from freesam.predictor import SamPredictor


def segment(
    images: Annotated[list[Path], typer.Argument(metavar="IMAGE|FOLDER", help="What to segment.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="OUT", help="Each image's masks go to OUT/<stem>/.")
    ],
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
    model: ModelOption = "vit_b",
    precision: PrecisionOption = "int8",
    device: DeviceOption = None,
) -> None:
    """Turn points and boxes into masks and an overlay picture. With neither, find every object."""
    with reporting(USAGE):
        prompts = Prompts.parse(point or [], box or [])
        identify(model)
        require_folder(output)
    with reporting(FAILED):
        paths = find_images(images)
        predictor = None
        done = 0
        for path, folder, image in _usable_images(paths, output, prompts):
            # Loaded only now, so that a mistake in the input is reported without the wait.
            predictor = predictor or load_predictor(model, precision, device)
            try:
                count = _segment_image(predictor, image, prompts, folder)
            except FreesamError as error:
                print_error(FreesamError(f"{path}: {error}"))
                continue
            typer.echo(f"{path}: {count} mask{'s' * (count != 1)} in {folder}")
            done += 1
    if done < len(paths):
        raise typer.Exit(FAILED)


def _usable_images(
    paths: list[Path], output: Path, prompts: Prompts
) -> Iterator[tuple[Path, Path, "np.ndarray"]]:
    """The path, output folder and pixels of each image that can be segmented. Reports the others."""
    from freesam.io.images import read_image
    from freesam.io.masks import require_replaceable

    for path, name in zip(paths, output_names(paths), strict=True):
        try:
            image = read_image(path)
            prompts.require_inside(path, width=image.shape[1], height=image.shape[0])
            require_folder(output / name)
            require_replaceable(output / name, path)
        except FreesamError as error:
            print_error(error)
        else:
            yield path, output / name, image


def _segment_image(predictor: "SamPredictor", image: "np.ndarray", prompts: Prompts, folder: Path) -> int:
    from freesam.cli.records import automatic_records, predict_records
    from freesam.io.masks import write_masks
    from freesam.io.overlay import draw_overlay

    if prompts.points or prompts.boxes:
        predictor.set_image(image)
        records = predict_records(predictor, prompts)
    else:
        records = automatic_records(predictor, image)
    masks = [record["segmentation"] for record in records]
    write_masks(folder, records, draw_overlay(image, masks, prompts.points, prompts.boxes))
    return len(records)
