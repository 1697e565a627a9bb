"""Writing a converted file, and reading one straight onto a device."""

import json
import os
import re
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from freesam.checkpoints.converted import Header, Record, read_header
from freesam.checkpoints.converted_model import architecture_of, blank_sam, recipes_of
from freesam.errors import FreesamError, first_line
from freesam.io.files import atomic_write
from freesam.io.headers import header_bytes
from freesam.models.sam import FusedImageEncoder, FusedSam
from freesam.stock import Sam

_UNSAVED_BUFFERS = ("pixel_mean", "pixel_std")  # segment-anything leaves them out of its state dict


def write_converted(sam: Sam, path: Path, *, source: Record, calibration: Record) -> None:
    """Write a model from `load` or `optimize`. `path` gets the whole file, or stays as it was."""
    try:
        architecture = _describe(sam)
        tensors = _on_cpu(_tensors_of(sam))
        _require_finite(tensors)
    except FreesamError as error:
        raise FreesamError(f"cannot save this model: {error}") from error
    header = Header(
        sam.image_encoder.precision, architecture, recipes_of(sam), _checksums(tensors), calibration, source
    )
    try:
        with atomic_write(path) as partial:
            save_file(tensors, partial, header.to_metadata())
    except (OSError, SafetensorError) as error:
        code = re.search(r"(?:os error|code:) (\d+)", str(error)) if os.name == "posix" else None
        reason = os.strerror(int(code[1])) if code else first_line(error)
        megabytes = sum(tensor.nbytes for tensor in tensors.values()) / 1e6
        raise FreesamError(f"cannot write {path} ({megabytes:,.1f} MB): {reason}") from error


@torch.inference_mode(False)
def read_converted(path: Path, device: torch.device) -> tuple[Sam, Header]:
    """The file's model on `device`, sharing no memory with the file."""
    try:
        header = read_header(path)
        sam = blank_sam(header.architecture, header.precision)
        _require_recipes(header.recipes, recipes_of(sam))
        tensors = load_file(path)
        _require_match(tensors, _tensors_of(sam))
        if device.type == "cpu":
            tensors = _read_unmapped(path, tensors)
        _require_finite(tensors)
        damaged = [name for name, crc in _checksums(tensors).items() if header.checksums.get(name) != crc]
        if damaged:
            raise FreesamError(f"the file is damaged: wrong checksum for tensor {_some(damaged)}")
    except (FreesamError, OSError, SafetensorError) as error:
        raise FreesamError(f"{path}: {first_line(error)}") from error
    for name, read in tensors.items():
        owner, _, attribute = name.rpartition(".")
        module, tensor = sam.get_submodule(owner), read.to(device)
        if isinstance(blank := getattr(module, attribute), nn.Parameter):
            tensor = nn.Parameter(tensor, blank.requires_grad)
        setattr(module, attribute, tensor)
    return sam, header


def _read_unmapped(path: Path, mapped: dict[str, Tensor]) -> dict[str, Tensor]:
    """Copies of the file's tensors. Copying from the map would hold the model in memory twice."""
    length, text = header_bytes(path)
    entries, copies = json.loads(text), {name: torch.empty_like(like) for name, like in mapped.items()}
    with path.open("rb") as file:
        for name, copy in copies.items():
            file.seek(8 + length + entries[name]["data_offsets"][0])
            file.readinto(copy.flatten().view(torch.uint8).numpy().data)  # a short read fails the checksum
    return copies


def _describe(sam: Sam) -> Record:
    """The architecture of a model, provided that a reader would build the very same model from it."""
    if type(sam) not in (Sam, FusedSam):
        raise FreesamError(
            f"it is a {type(sam).__module__}.{type(sam).__name__}, and only segment-anything's Sam can be "
            "saved, from freesam.load or after freesam.optimize"
        )
    if not isinstance(sam.image_encoder, FusedImageEncoder):
        raise FreesamError(
            "its encoder is not one that freesam.load gives, or that freesam.optimize has replaced as a whole"
        )
    try:
        architecture = architecture_of(sam)
    except (AttributeError, IndexError, TypeError) as error:
        raise FreesamError(f"its parts are not segment-anything's: {first_line(error)}") from error
    blank, parts = blank_sam(architecture, sam.image_encoder.precision), dict(sam.named_modules())
    for name, wanted in blank.named_modules():
        if wanted is not blank and wanted is not blank.image_encoder:
            _require_same_module(name, parts.get(name), wanted)
    _require_match(_tensors_of(sam), _tensors_of(blank))
    return architecture


def _require_same_module(name: str, found: nn.Module | None, wanted: nn.Module) -> None:
    if type(found) is not type(wanted):
        raise FreesamError(f"{name} is a {type(found).__name__}, not SAM's {type(wanted).__name__}")
    for setting, value in vars(wanted).items():
        plain = isinstance(value, int | float | str | tuple) and setting[0] != "_" and setting != "training"
        if plain and (theirs := getattr(found, setting, None)) != value:
            raise FreesamError(f"{name}.{setting} is {theirs!r}, and the file can only hold {value!r}")


def _require_recipes(found: Record, wanted: Record) -> None:
    for layer in {**wanted, **found}:
        if layer not in wanted:
            raise FreesamError(f"the file has a recipe for {layer}, which is no layer of its architecture")
        if not isinstance(recipe := found.get(layer), dict):
            raise FreesamError(f"the file has no recipe for {layer}")
        for key in {**wanted[layer], **recipe}:
            if recipe.get(key) != wanted[layer].get(key):
                raise FreesamError(
                    f"unknown recipe for {layer}: {key} is {recipe.get(key)!r}; a newer freesam may read it"
                )


def _require_match(found: dict[str, Tensor], wanted: dict[str, Tensor]) -> None:
    if missing := [name for name in wanted if name not in found]:
        raise FreesamError(f"missing tensor {_some(missing)}")
    if extra := [name for name in found if name not in wanted]:
        raise FreesamError(f"unexpected tensor {_some(extra)}")
    for name, tensor in found.items():
        if tensor.shape != wanted[name].shape:
            raise FreesamError(f"{name} has the shape {list(tensor.shape)}, not {list(wanted[name].shape)}")
        if tensor.dtype != wanted[name].dtype:
            raise FreesamError(f"{name} is {tensor.dtype}, not {wanted[name].dtype}")


def _require_finite(tensors: dict[str, Tensor]) -> None:
    # The extremes keep a NaN, and unlike isfinite they need no temporary as large as the tensor.
    floats = {name: tensor for name, tensor in tensors.items() if tensor.is_floating_point()}
    if bad := [name for name, tensor in floats.items() if not torch.stack(tensor.aminmax()).isfinite().all()]:
        raise FreesamError(f"NaN or infinity in tensor {_some(bad)}")


def _checksums(tensors: dict[str, Tensor]) -> dict[str, int]:
    buffers = [tensor.flatten().view(torch.uint8).numpy().data for tensor in tensors.values()]
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:  # zlib lets go of the interpreter's lock
        return dict(zip(tensors, pool.map(zlib.crc32, buffers), strict=True))


def _tensors_of(sam: Sam) -> dict[str, Tensor]:
    return {**sam.state_dict(), **{name: getattr(sam, name) for name in _UNSAVED_BUFFERS}}


def _on_cpu(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Contiguous, and with no memory in common: safetensors refuses tied weights."""
    result, seen = {}, set()
    for name, tensor in tensors.items():
        storage = tensor.untyped_storage()
        shared = storage.data_ptr() in seen or storage.nbytes() != tensor.nbytes
        seen.add(storage.data_ptr())
        result[name] = tensor.to("cpu", copy=shared).contiguous()
    return result


def _some(names: list[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more" if len(names) > 1 else "")
