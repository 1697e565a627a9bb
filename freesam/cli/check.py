"""`freesam check`."""

import hashlib
import io
import json
import os
from pathlib import Path
from typing import Annotated

import typer

import freesam
from freesam.checkpoints.sources import identify
from freesam.cli.console import FAILED, USAGE, DeviceOption, ModelOption, reporting
from freesam.errors import FreesamError
from freesam.io.files import atomic_write, find_images
from freesam.models.family import hub_ids

EXAMPLES = """
freesam check my-images/ --model vit_h
freesam check val2017/ --annotations instances.json --picture worst.png
"""
_PICTURE_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG"}


def check(
    images: Annotated[
        list[Path] | None,
        typer.Argument(metavar="IMAGE|FOLDER", help="The test images. The default is a built-in photograph."),
    ] = None,
    model: ModelOption = "vit_b",
    reference: Annotated[
        str | None,
        typer.Option(
            metavar="SOURCE", help="The float model to compare with. The default is the model's checkpoint."
        ),
    ] = None,
    annotations: Annotated[
        Path | None, typer.Option(metavar="FILE", help="COCO instance annotations of the images in FOLDER.")
    ] = None,
    picture: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw the worst masks into this PNG or JPEG.")
    ] = None,
    device: DeviceOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
) -> None:
    """Test whether int8 keeps the float model's masks."""
    with reporting(USAGE):
        identify(model, hub_ids())
        if reference is not None:
            identify(reference, hub_ids())
        if annotations is not None and not (images and len(images) == 1 and os.path.isdir(images[0])):
            raise FreesamError("--annotations needs one FOLDER, which holds the annotated images")
    with reporting(FAILED):
        paths = _readable_images(images or [], annotations)
    with reporting(USAGE):
        if picture is not None:
            _require_writable(picture, paths)
        from freesam.loader import pick_device

        target = pick_device(device)
    with reporting(FAILED):
        sam = freesam.load(model, device=target)
        inputs = images if annotations is not None else paths or None
        report = freesam.check(sam, inputs, reference=reference, annotations=annotations)
    typer.echo(json.dumps(report.to_dict(), indent=2) if as_json else str(report))
    if picture is not None:
        report.picture().save(drawn := io.BytesIO(), _PICTURE_FORMATS[picture.suffix.lower()])
        with reporting(FAILED), atomic_write(picture) as file:
            file.write_bytes(_signed(drawn.getvalue()))
    if not report.passed:
        raise typer.Exit(FAILED)


def _readable_images(inputs: list[Path], annotations: Path | None) -> list[Path]:
    """The images to check. Reads each now, so that a bad one fails before minutes of work."""
    if annotations is None:
        paths = find_images(inputs)
        for path in paths:
            freesam.read_image(path)
        return paths
    from freesam.accuracy.annotations import read_annotations

    annotated = read_annotations(annotations, inputs[0])
    for image in annotated:
        image.read()
    return [image.path for image in annotated]


def _require_writable(picture: Path, images: list[Path]) -> None:
    if picture.suffix.lower() not in _PICTURE_FORMATS:
        raise FreesamError(f"--picture {picture}: the name must end in {', '.join(_PICTURE_FORMATS)}")
    if os.path.isdir(picture) or not (os.path.isdir(picture.parent) and os.access(picture.parent, os.W_OK)):
        raise FreesamError(f"--picture {picture}: not a file in a folder that can be written to")
    if picture.resolve() in (image.resolve() for image in images):
        raise FreesamError(f"--picture {picture} would overwrite one of the images")
    if os.path.exists(picture) and not _is_replaceable(picture):
        raise FreesamError(
            f"--picture {picture} would overwrite a file of yours: move it, or choose another name"
        )


def _signed(picture: bytes) -> bytes:
    """With its checksum after its end, where decoders do not look and editors do not keep it."""
    return picture + hashlib.sha256(picture).digest()


def _is_replaceable(path: Path) -> bool:
    """An empty file is, such as one from mktemp."""
    return path.is_file() and (content := path.read_bytes()) in (b"", _signed(content[:-32]))
