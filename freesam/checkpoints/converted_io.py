"""Writing a converted file, and reading one straight onto a device."""

import json
import os
import re
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import nn

from freesam.checkpoints.converted import Header, Record, read_header
from freesam.checkpoints.tensors import Tensors, refuse_any, require_same_shapes
from freesam.errors import FreesamError, first_line, prefixed
from freesam.io.files import atomic_write
from freesam.io.headers import header_bytes
from freesam.kernels.operands import Smoothing, padded_width
from freesam.layers.linear import WEIGHT_DTYPES, FloatLinear, Int8Linear, Linear, precision_of


def write_converted(
    model: nn.Module, path: Path, architecture: Record, *, source: Record, calibration: Record
) -> None:
    """Write atomically: on failure, `path` is unchanged."""
    tensors, recipes = _on_cpu(tensors_of(model)), _recipes_of(model)
    with prefixed("cannot save this model"):
        require_finite(tensors)
    header = Header(precision_of(model), architecture, recipes, _checksums(tensors), calibration, source)
    try:
        with atomic_write(path) as file:
            save_file(tensors, file, header.to_metadata())
    except (OSError, SafetensorError) as error:
        code = re.search(r"(?:os error|code:) (\d+)", str(error)) if os.name == "posix" else None
        reason = os.strerror(int(code[1])) if code else first_line(error)
        megabytes = sum(tensor.nbytes for tensor in tensors.values()) / 1e6
        raise FreesamError(f"cannot write {path} ({megabytes:,.1f} MB): {reason}") from error


@torch.inference_mode(False)
def read_converted(
    path: Path, device: torch.device, blank_of: Callable[[Header], nn.Module]
) -> tuple[nn.Module, Header]:
    """Load the file's model onto `device`, without mapping the file. `blank_of` builds an empty model."""
    try:
        header = read_header(path)
        if header.precision not in WEIGHT_DTYPES:
            raise FreesamError(
                f"unknown precision {header.precision!r} in the file: a newer freesam may read it"
            )
        model = blank_of(header)
        _require_recipes(header.recipes, _recipes_of(model))
        tensors = load_file(path)
        require_match(tensors, tensors_of(model))
        if device.type == "cpu":
            tensors = _read_unmapped(path, tensors)
        require_finite(tensors)
        damaged = [name for name, crc in _checksums(tensors).items() if header.checksums.get(name) != crc]
        refuse_any("the file is damaged: wrong checksum for tensor", damaged)
    except (FreesamError, OSError, SafetensorError) as error:
        raise FreesamError(f"{path}: {first_line(error)}") from error
    assign(model, tensors, device)
    return model, header


def assign(model: nn.Module, tensors: Tensors, device: torch.device) -> None:
    """Put the tensors in the place of a blank model's."""
    for name, read in tensors.items():
        owner, _, attribute = name.rpartition(".")
        module, tensor = model.get_submodule(owner), read.to(device)
        if isinstance(blank := getattr(module, attribute), nn.Parameter):
            tensor = nn.Parameter(tensor, blank.requires_grad)
        setattr(module, attribute, tensor)


def blank_linear(like: Linear, precision: str) -> Linear:
    """A layer of the same size in this precision, on the meta device."""
    inputs, outputs, empty = like.in_features, like.out_features, partial(torch.empty, device="meta")
    dtype, vector = WEIGHT_DTYPES[precision], partial(empty, dtype=torch.float32)
    if precision != "int8":
        return FloatLinear(empty(outputs, inputs, dtype=dtype), vector(outputs), dtype)
    weight, smoothing = (
        empty(outputs, padded_width(inputs), dtype=dtype),
        Smoothing(vector(inputs), vector(inputs)),
    )
    return Int8Linear(weight, vector(outputs), smoothing, vector(outputs), vector(outputs))


def require_same_tensors(model: nn.Module, blank: nn.Module) -> None:
    require_match(tensors_of(model), tensors_of(blank))


def require_same_modules(model: nn.Module, blank: nn.Module) -> None:
    """Compare the classes and settings of all parts but the model and its image encoder themselves."""
    parts = dict(model.named_modules())
    for name, wanted in blank.named_modules():
        if name in ("", "image_encoder"):
            continue
        if type(found := parts.get(name)) is not type(wanted):
            raise FreesamError(f"{name} is a {type(found).__name__}, not SAM's {type(wanted).__name__}")
        for setting, value in vars(wanted).items():
            plain = (
                isinstance(value, int | float | str | tuple) and setting[0] != "_" and setting != "training"
            )
            if plain and (theirs := getattr(found, setting, None)) != value:
                raise FreesamError(f"{name}.{setting} is {theirs!r}, and the file can only hold {value!r}")


def _read_unmapped(path: Path, mapped: Tensors) -> Tensors:
    """Copies of the file's tensors. Copying from the map would hold the model in memory twice."""
    length, text = header_bytes(path)
    entries, copies = json.loads(text), {name: torch.empty_like(like) for name, like in mapped.items()}
    with path.open("rb") as file:
        for name, copy in copies.items():
            file.seek(8 + length + entries[name]["data_offsets"][0])
            file.readinto(copy.flatten().view(torch.uint8).numpy().data)  # a short read fails the checksum
    return copies


def _recipes_of(model: nn.Module) -> Record:
    """Each linear layer's quantization recipe, by layer name."""
    recipes: Record = {}
    for name, layer in model.named_modules():
        if isinstance(layer, Linear):
            recipes[name] = {"weights": precision_of(layer)}
        if isinstance(layer, Int8Linear):
            recipes[name] |= {
                "rotation": "regular_hadamard_64",
                "weight_scales": "per_output_channel",
                "activation_scales": "per_token_and_group" if name.endswith(".lin2") else "per_token",
                "kept_columns": [],
            }
    return recipes


def _require_recipes(found: Record, wanted: Record) -> None:
    for layer in {**wanted, **found}:
        if layer not in wanted:
            raise FreesamError(f"the file has a recipe for {layer}, which is not in its architecture")
        if not isinstance(recipe := found.get(layer), dict):
            raise FreesamError(f"the file has no recipe for {layer}")
        for key in {**wanted[layer], **recipe}:
            if recipe.get(key) != wanted[layer].get(key):
                raise FreesamError(
                    f"unknown recipe for {layer}: {key} is {recipe.get(key)!r}; a newer freesam may read it"
                )


def require_match(found: Tensors, wanted: Tensors) -> None:
    require_same_shapes(found, wanted)
    for name, tensor in found.items():
        if tensor.dtype != wanted[name].dtype:
            raise FreesamError(f"{name} is {tensor.dtype}, not {wanted[name].dtype}")


def require_finite(tensors: Tensors) -> None:
    # aminmax propagates NaN, and unlike isfinite needs no temporary as large as the tensor.
    floats = {name: tensor for name, tensor in tensors.items() if tensor.is_floating_point()}
    bad = [name for name, tensor in floats.items() if not torch.stack(tensor.aminmax()).isfinite().all()]
    refuse_any("NaN or infinity in tensor", bad)


def _checksums(tensors: Tensors) -> dict[str, int]:
    buffers = [tensor.flatten().view(torch.uint8).numpy().data for tensor in tensors.values()]
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:  # zlib releases the GIL
        return dict(zip(tensors, pool.map(zlib.crc32, buffers), strict=True))


def tensors_of(model: nn.Module) -> Tensors:
    """The state dict, plus the model's non-persistent buffers, such as SAM's pixel mean."""
    return model.state_dict() | dict(model.named_buffers(recurse=False, remove_duplicate=False))


def _on_cpu(tensors: Tensors) -> Tensors:
    """Contiguous, and with no memory in common: safetensors refuses tied weights."""
    result, seen = {}, set()
    for name, tensor in tensors.items():
        storage = tensor.untyped_storage()
        shared = storage.data_ptr() in seen or storage.nbytes() != tensor.nbytes
        seen.add(storage.data_ptr())
        result[name] = tensor.to("cpu", copy=shared).contiguous()
    return result
