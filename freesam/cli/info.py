"""`freesam info`."""

import platform
from importlib import metadata
from typing import Annotated

import typer

import freesam
from freesam.cli.console import USAGE, DeviceOption, PrecisionOption, reporting
from freesam.cli.help import MODEL

EXAMPLES = "freesam info --model vit_h"
_MODEL_HELP = "Also list the kernel that each of this model's layers uses."


def info(
    model: Annotated[
        str | None, typer.Option(metavar="SOURCE", help=_MODEL_HELP, rich_help_panel=MODEL)
    ] = None,
    precision: PrecisionOption = "int8",
    device: DeviceOption = None,
) -> None:
    """Show which kernels this machine uses, and why."""
    with reporting(USAGE):
        import torch

        from freesam.kernels.dispatch import describe
        from freesam.loader import pick_device

        target = pick_device(device)
        name = torch.cuda.get_device_name(target) if target.type == "cuda" else platform.machine()
        rows = [
            ("freesam", freesam.__version__),
            ("python", platform.python_version()),
            ("torch", str(torch.__version__)),
            *((package, _version(package)) for package in ("triton", "segment-anything")),
            ("device", f"{target} ({name})"),
            *describe(target),
        ]
    width = max(len(topic) for topic, _ in rows)
    for topic, text in rows:
        typer.echo(f"{topic:<{width}}  {text}")
    if model is not None:
        with reporting(USAGE):
            typer.echo(f"\n{freesam.explain(freesam.load(model, device=target, precision=precision))}")


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"
