"""`freesam info`."""

import platform
from importlib import metadata

import typer

import freesam
from freesam.cli.console import USAGE, DeviceOption, reporting


def info(device: DeviceOption = None) -> None:
    """Show which kernels this machine gets, and why."""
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


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"
