"""`freesam.load` and `freesam.save`: a checkpoint in, a fast Sam out, and that Sam to one file."""

import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch

from freesam import memory
from freesam.checkpoints.cache import cache_folder, cached
from freesam.checkpoints.converted import Record, is_converted
from freesam.checkpoints.converted_io import read_converted, write_converted
from freesam.checkpoints.origin import Origin
from freesam.checkpoints.read import read_sam
from freesam.checkpoints.sources import Source, locate
from freesam.errors import FreesamError
from freesam.io.files import require_writable
from freesam.kernels import dispatch
from freesam.models.sam import PRECISIONS
from freesam.quantize.convert import convert_sam
from freesam.stock import Sam
from freesam.torch_state import torch_defaults

_log = logging.getLogger("freesam")


@torch_defaults()
def load(
    source: Source = "vit_b", *, device: str | torch.device | None = None, precision: str = "int8"
) -> Sam:
    """Load a SAM whose image encoder runs on freesam's kernels.

    source: `vit_b`, `vit_l`, `vit_h`, a Hugging Face id, a folder, a checkpoint or a converted file.
    device: None takes CUDA, then MPS, then the CPU.
    precision: the image encoder's: `int8`, `fp16`, `bf16` or `fp32`. The rest of the model is always fp32.
        A converted file runs as it was saved: it accepts the default, and the precision that it holds.

    A checkpoint's int8 conversion is kept in the user's cache folder for the next load.
    """
    require_precision(precision)
    with memory.MODEL:
        return _load(source, pick_device(device), precision)


def _load(source: Source, target: torch.device, precision: str) -> Sam:
    origin = Origin.of(source, locate(source))
    if is_converted(origin.path):
        dispatch.prepare(target)
        return _load_converted(origin.path, precision, target)
    origin.calibration = _calibration(precision)
    if precision == "int8" and cache_folder() is not None:
        sam = _load_cached(origin, target)
    else:
        sam = convert_sam(read_sam(origin.path), precision=precision, device=target)
    if precision == "fp32" and target.type == "cpu":
        # Nothing has copied these out of the mapped file, which the user is free to overwrite.
        for tensor in sam.image_encoder.blocks.state_dict(keep_vars=True).values():
            tensor.data = tensor.data.clone()
    sam._freesam_origin = origin
    return sam


def save(sam: Sam, path: str | os.PathLike[str]) -> None:
    """Write a Sam from `load` or `optimize` as one safetensors file, which `load` reads back exactly.

    A file that is already at `path` is replaced, but only once the new one is whole.
    """
    if not isinstance(path, str | os.PathLike):
        raise FreesamError(f"the file to save to must be a path, not {type(path).__name__}")
    target, origin = Path(os.path.expanduser(path)), _origin_of(sam)
    require_writable(target)
    if origin is None:
        write_converted(sam, target, source={}, calibration={})
    elif not origin.converted and target.exists() and origin.path.exists() and target.samefile(origin.path):
        raise FreesamError(f"cannot write {target}: it is the float checkpoint that the model came from")
    else:
        write_converted(sam, target, source=origin.hashed_source(), calibration=origin.calibration)


@torch_defaults()
def convert_checkpoint(
    source: Source,
    *,
    device: torch.device,
    images: Sequence[np.ndarray] | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Sam:
    """A new int8 conversion, past the cache. `images` and `progress` are as for `convert_sam`."""
    origin = Origin.of(source, locate(source))
    if is_converted(origin.path):
        raise FreesamError(f"{origin.path} is converted already: give the float checkpoint")
    origin.calibration = _calibration("int8", len(images or ()))
    sam = convert_sam(
        read_sam(origin.path), precision="int8", device=device, images=images, progress=progress
    )
    sam._freesam_origin = origin
    return sam


def checkpoint_of(sam: Sam) -> Path | None:
    """The float checkpoint behind a model from `load`; for a converted file, if it can be found unchanged."""
    origin = _origin_of(sam)
    return None if origin is None else origin.float_checkpoint()


def _origin_of(sam: Sam) -> Origin | None:
    return getattr(sam, "_freesam_origin", None)


def _calibration(precision: str, images: int = 0) -> Record:
    if precision != "int8":
        return {}
    if images:
        return {"data": "user", "images": images, "rounding": "error_compensated"}
    return {"data": "built_in", "images": 1, "rounding": "nearest"}


def _load_converted(path: Path, precision: str, device: torch.device) -> Sam:
    sam, header = read_converted(path, device)
    if precision not in ("int8", header.precision):
        raise FreesamError(
            f"{path} holds {header.precision} weights: for {precision}, load the checkpoint it was made from"
        )
    sam._freesam_origin = Origin(path, header.source, header.calibration, converted=True)
    return sam


def _load_cached(origin: Origin, device: torch.device) -> Sam:
    def build() -> Sam:
        original, name = read_sam(origin.path), origin.source["hub_id"] or origin.path.name
        _log.info("converting %s to int8; later runs will use the cached result", name)
        return convert_sam(original, precision="int8", device=device)

    def write(sam: Sam, entry: Path) -> None:
        if not origin.is_unchanged():
            raise FreesamError(f"{origin.path} changed while it was being read")
        write_converted(sam, entry, source=origin.source, calibration=origin.calibration)

    if (sha256 := origin.hashed_source()["sha256"]) is None:
        return build()
    return cached(sha256, read=lambda entry: read_converted(entry, device)[0], build=build, write=write)


def require_precision(precision: str) -> None:
    if precision not in PRECISIONS:
        raise FreesamError(f"unknown precision {precision!r}: use {', '.join(PRECISIONS)}")


def pick_device(device: str | torch.device | None) -> torch.device:
    """The device asked for, if this machine has it; for None, the best that it has."""
    counts = {
        "cuda": torch.cuda.device_count() if torch.cuda.is_available() else 0,
        "mps": int(torch.backends.mps.is_available()),
        "cpu": 1,
    }
    if device is None:
        device = next(kind for kind, count in counts.items() if count)
    try:
        picked = torch.device(device)
        count = counts[picked.type]
    except (KeyError, RuntimeError, TypeError):
        raise FreesamError(f"unknown device {str(device)!r}: use cpu, cuda, cuda:N or mps") from None
    if (picked.index or 0) >= count:
        raise FreesamError(f"device {picked} is not available: torch finds {count} of type {picked.type}")
    return picked
