"""What the commands over many images do before the first one."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from freesam.cli.console import USAGE, reporting
from freesam.errors import FreesamError

if TYPE_CHECKING:
    from freesam.predictor import SamPredictor


def require_folder(output: Path) -> None:
    nearest = next(path for path in (output, *output.absolute().parents) if os.path.exists(path))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise FreesamError(f"cannot write to {output}: {nearest} is not a writable folder")


def load_predictor(model: str, precision: str, device: str | None) -> "SamPredictor":
    from freesam.loader import load, pick_device, require_precision
    from freesam.predictor import SamPredictor

    with reporting(USAGE):
        require_precision(precision)
        target = pick_device(device)
    return SamPredictor(load(model, device=target, precision=precision))
