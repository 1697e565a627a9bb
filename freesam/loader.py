"""`freesam.load` and `freesam.save`: a checkpoint in, a fast model out, and that model to one file."""

import contextlib
import hashlib
import json
import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch

from freesam import memory
from freesam.checkpoints.cache import cache_folder, cached
from freesam.checkpoints.converted import Header, Record, is_converted
from freesam.checkpoints.converted_io import read_converted, write_converted
from freesam.checkpoints.origin import Origin, require_not_source
from freesam.checkpoints.quantized import QuantizedError, fill, int8_layers, with_zero_matrices
from freesam.checkpoints.sources import Source, locate
from freesam.checkpoints.tensors import Tensors, read_tensors
from freesam.errors import FreesamError, prefixed
from freesam.io.files import require_writable
from freesam.kernels import dispatch
from freesam.layers.linear import WEIGHT_DTYPES
from freesam.models.family import Model, Progress, families, family_named, family_of, hub_ids
from freesam.torch_state import torch_defaults

_log = logging.getLogger("freesam")


Stated = Mapping[str, object]
"""Facts about a model that its weights do not reveal, as for `Family.read_as`."""


def load(
    source: Source = "vit_b",
    *,
    device: str | torch.device | None = None,
    precision: str = "int8",
    image_size: int | None = None,
) -> Model:
    """Load a SAM or a SAM 2 whose image encoder runs on freesam's kernels.

    source: `vit_b`, `vit_l`, `vit_h`, `sam2.1_hiera_tiny` (or `_small`, `_base_plus`, `_large`), a Hugging
        Face id, a folder, a checkpoint or a converted file. A name or an id may end in `@revision`.
    device: None takes CUDA, then MPS, then the CPU.
    precision: the image encoder's: `int8`, `fp16`, `bf16` or `fp32`. The rest of the model is always fp32.
        A converted file runs as it was saved: it accepts the default, and the precision that it holds.
    image_size: for a SAM 2 that was not trained at 1024 pixels, which its weights do not reveal.

    A checkpoint's int8 conversion is kept in the user's cache folder for the next load.
    """
    return load_as(source, _sized(image_size), device=device, precision=precision)


@torch_defaults()
def load_as(source: Source, stated: Stated, *, device: str | torch.device | None, precision: str) -> Model:
    require_precision(precision)
    target, origin = pick_device(device), Origin.of(source, hub_ids())
    dispatch.prepare(target)
    with memory.MODEL:
        if is_converted(origin.path):
            return _load_converted(origin.path, stated, precision, target)
        origin.calibration, stated = _calibration(precision), _with_configured(stated, origin.path)
        try:
            if precision == "int8" and cache_folder() is not None:
                model = _load_cached(origin, stated, target)
            else:
                model = read_float(origin.path, stated)
                model = family_of(model).convert(model, precision=precision, device=target)
        except QuantizedError:
            if precision != "int8":
                raise
            model = _load_quantized(origin.path, stated, target)
            origin = Origin(origin.path, {}, converted=True)
    model._freesam_origin = origin
    return model


def save(sam: Model, path: str | os.PathLike[str]) -> None:
    """Write a model from `load` or `optimize` as one safetensors file, which `load` reads back exactly.

    A file that is already at `path` is replaced, but only once the new one is complete, and never if it
    may be the checkpoint that the model came from.
    """
    if not isinstance(path, str | os.PathLike):
        raise FreesamError(f"the file to save to must be a path, not {type(path).__name__}")
    target, origin = Path(os.path.expanduser(path)), getattr(sam, "_freesam_origin", None)
    require_writable(target)
    require_not_source(sam, target)
    _write(sam, target, origin)


def read_float(source: Source, stated: Stated | None = None) -> Model:
    """The checkpoint's own fp32 model, on the CPU and in eval mode."""
    path = locate(source, hub_ids())
    with prefixed(path):
        tensors = read_tensors(path)
        if not int8_layers(tensors):
            return _read(tensors, _with_configured(stated or {}, path))
    raise QuantizedError(f"{path} holds int8 weights: for float ones, give the checkpoint it was made from")


@torch_defaults()
def convert_checkpoint(
    source: Source,
    *,
    device: torch.device,
    images: Sequence[np.ndarray] | None = None,
    progress: Progress | None = None,
    image_size: int | None = None,
) -> Model:
    """A new int8 conversion that bypasses the cache. `images` and `progress` are as for `Family.convert`."""
    origin = Origin.of(source, hub_ids())
    if is_converted(origin.path):
        raise FreesamError(f"{origin.path} is converted already: give the float checkpoint")
    origin.calibration = _calibration("int8", len(images or ()))
    model = read_float(origin.path, _sized(image_size))
    model = family_of(model).convert(model, precision="int8", device=device, images=images, progress=progress)
    model._freesam_origin = origin
    return model


def checkpoint_of(model: Model) -> Path | None:
    """The float checkpoint behind a model from `load`; for a converted file, if it can be found unchanged."""
    origin = getattr(model, "_freesam_origin", None)
    return None if origin is None else origin.float_checkpoint(hub_ids())


def _calibration(precision: str, images: int = 0) -> Record:
    if precision != "int8":
        return {}
    if images:
        return {"data": "user", "images": images, "rounding": "error_compensated"}
    return {"data": "built_in", "images": 1, "rounding": "nearest"}


def _sized(image_size: int | None) -> Stated:
    return {} if image_size is None else {"image_size": image_size}


def _with_configured(stated: Stated, checkpoint: Path) -> Stated:
    beside = (fact for family in families() for fact in family.stated_beside(checkpoint).items())
    return {**dict(beside), **stated}


def _read(tensors: Tensors, stated: Stated) -> Model:
    family = next(family for family in families() if family.recognizes(tensors))
    return family.read_as(tensors, stated) if stated else family.read(tensors)


def _blank(header: Header) -> Model:
    return family_named(header.architecture.get("family")).blank(header.architecture, header.precision)


def _write(model: Model, path: Path, origin: Origin | None) -> None:
    with prefixed("cannot save this model"):
        architecture = family_of(model).architecture(model)
    source, calibration = ({}, {}) if origin is None else (origin.hashed_source(), origin.calibration)
    write_converted(model, path, architecture, source=source, calibration=calibration)


def _load_converted(path: Path, stated: Stated, precision: str, device: torch.device) -> Model:
    model: Model
    model, header = read_converted(path, device, _blank)
    if precision not in ("int8", header.precision):
        raise FreesamError(
            f"{path} holds {header.precision} weights: for {precision}, load the checkpoint it was made from"
        )
    held = family_of(model).stated(model)
    for name, value in stated.items():
        if held.get(name) != value:
            raise FreesamError(f"{path} is converted, so its {name} is fixed: it cannot be set to {value}")
    model._freesam_origin = Origin(path, header.source, header.calibration, converted=True)
    return model


def _load_quantized(path: Path, stated: Stated, device: torch.device) -> Model:
    """The model whose int8 `state_dict()` is in the file."""
    with prefixed(path):
        tensors = read_tensors(path)
        outline = _read(with_zero_matrices(tensors), stated)
        family = family_of(outline)
        floats = family.convert(outline, precision="fp16", device=torch.device("cpu"))
        model = family.blank(family.architecture(floats), "int8")
        fill(model, floats, tensors, device)
    return model


def _load_cached(origin: Origin, stated: Stated, device: torch.device) -> Model:
    def build() -> Model:
        original, name = read_float(origin.path, stated), origin.source["hub_id"] or origin.path.name
        _log.info("converting %s to int8; later runs will use the cached result", name)
        return family_of(original).convert(original, precision="int8", device=device)

    def write(model: Model, entry: Path) -> None:
        if not origin.is_unchanged():
            raise FreesamError(f"{origin.path} changed while it was being read")
        _write(model, entry, origin)

    if (sha256 := origin.hashed_source()["sha256"]) is None:
        return build()
    if stated:
        sha256 = hashlib.sha256(
            json.dumps([sha256, stated], sort_keys=True, default=repr).encode()
        ).hexdigest()
    return cached(
        sha256, read=lambda entry: read_converted(entry, device, _blank)[0], build=build, write=write
    )


def require_precision(precision: str) -> None:
    if precision not in tuple(WEIGHT_DTYPES):
        raise FreesamError(f"unknown precision {precision!r}: use {', '.join(WEIGHT_DTYPES)}")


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


def start_device(device: str | torch.device | None) -> None:
    """Begin to start a GPU that `load` will be given. A bad device is left for `load` to report."""
    with contextlib.suppress(FreesamError):
        dispatch.prepare(pick_device(device))
