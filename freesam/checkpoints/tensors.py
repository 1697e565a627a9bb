"""Reading the tensors of a safetensors or torch file, memory-mapped, without running any code from it."""

import json
import pickle
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import TypeGuard

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from freesam.checkpoints.safe_pickle import PickledModule, load_archive, load_legacy
from freesam.errors import FreesamError, first_line
from freesam.io.embeddings import is_embedding
from freesam.memory import is_out_of_memory

Tensors = dict[str, torch.Tensor]

_WRAPPERS = ("model", "state_dict", "model_state", "model_state_dict", "module", "net")
_TRUNCATED = "the file is truncated, as by an interrupted download: fetch it again"


def read_tensors(path: Path) -> Tensors:
    """The file's named tensors, on the CPU. Its first bytes decide the format, not its name."""
    if is_embedding(path):
        raise FreesamError("this is an image's embedding, not a model: give it to freesam.load_embedding")
    try:
        content = _parse(path)
    except FreesamError:
        raise
    except Exception as error:  # the parsers raise anything from KeyError to their own types
        if is_out_of_memory(error):
            raise
        raise FreesamError(f"cannot read the checkpoint: {first_line(error)}") from error
    return _unwrap(content)


def is_checkpoint(path: Path) -> bool:
    try:
        return path.is_file() and bool(read_tensors(path))
    except FreesamError:
        return False


def require_same_shapes(found: Tensors, wanted: Tensors) -> None:
    """The checks of a strict `load_state_dict`, with one-line errors."""
    refuse_any("missing tensor", [name for name in wanted if name not in found])
    refuse_any("unexpected tensor", [name for name in found if name not in wanted])
    for name, tensor in found.items():
        if tensor.shape != wanted[name].shape:
            shapes = f"{list(tensor.shape)}, not {list(wanted[name].shape)}"
            raise FreesamError(f"wrongly shaped tensor {name}: {shapes}")


def as_fp32(tensors: Tensors, stays_mapped: Callable[[str], bool]) -> Tensors:
    """Finite fp32 tensors. All are copies, except fp32 ones whose names `stays_mapped` accepts."""
    refuse_any("non-float tensor", [name for name, x in tensors.items() if not x.is_floating_point()])
    result = {name: x.detach().to(torch.float32, copy=not stays_mapped(name)) for name, x in tensors.items()}
    for name, tensor in result.items():
        if not tensor.sum().isfinite():  # one pass, and no temporary as large as the tensor
            raise FreesamError(f"{name} holds NaN or infinity: the weights are damaged")
    return result


def refuse_any(problem: str, names: list[str]) -> None:
    if names:
        raise FreesamError(
            f"{problem} {names[0]}" + (f" and {len(names) - 1} more" if len(names) > 1 else "")
        )


def _unwrap(content: object) -> Tensors:
    """Extract the state dict from any training state around it."""
    for _ in _WRAPPERS:
        if isinstance(content, dict):
            inner = (content.get(key) for key in _WRAPPERS)
            content = next((item for item in inner if isinstance(item, dict | PickledModule)), content)
    if isinstance(content, PickledModule):
        raise FreesamError(
            "the file is a whole pickled model, which cannot be loaded without running code: "
            "save its state_dict() instead"
        )
    if _is_state_dict(content):
        return content
    entries = content if isinstance(content, dict) else {}
    found = {str(key): item for key, item in entries.items() if _is_state_dict(item) and _has_matrix(item)}
    if len(found) > 1:
        raise FreesamError(f"the file holds several state dicts ({', '.join(found)}): save the model's alone")
    if not found:
        raise FreesamError("the file holds no plain state dict, at the top level or under a key")
    return found.popitem()[1]


def _is_state_dict(content: object) -> TypeGuard[Tensors]:
    return isinstance(content, dict) and all(
        isinstance(name, str) and isinstance(tensor, torch.Tensor) for name, tensor in content.items()
    )


def _has_matrix(tensors: Tensors) -> bool:
    """A model has one. A loss's state or a dictionary of scores does not."""
    return any(tensor.ndim > 1 for tensor in tensors.values())


def _parse(path: Path) -> object:
    with path.open("rb") as file:
        head = file.read(64)
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if head[8:9] == b"{" and head[7] == 0:  # eight bytes of length, then a JSON header
        return _parse_safetensors(path, int.from_bytes(head[:8], "little"))
    if head.startswith(b"PK"):
        return _parse_archive(path)
    if text.startswith(b"version https://git-lfs"):
        raise FreesamError("the file is a Git LFS pointer, not the weights: run `git lfs pull`")
    if text.startswith(b"<") and len(head) > 8:
        raise FreesamError("the file is an HTML page, not weights: download it again from a direct link")
    if len(head) <= 8:
        raise FreesamError(_TRUNCATED)
    if head.startswith(b"\x80"):
        return _parse_pickle(path)
    raise FreesamError("it is neither a safetensors nor a PyTorch file")


def _parse_safetensors(path: Path, header_size: int) -> Tensors:
    try:
        return load_file(path)
    except SafetensorError as error:
        data_size = path.stat().st_size - 8 - header_size
        if data_size >= 0:
            with path.open("rb") as file:
                header = json.loads(file.read(8 + header_size)[8:])
            header.pop("__metadata__", None)
            if all(entry["data_offsets"][1] <= data_size for entry in header.values()):
                raise
        raise FreesamError(_TRUNCATED) from error


def _parse_archive(path: Path) -> object:
    if not zipfile.is_zipfile(path):  # the directory of a zip file is at its end
        raise FreesamError(_TRUNCATED)
    # For the version, see `safe_pickle`. By that suffix, torch.load would take the file for what it is not.
    if torch.__version__ < "2.10" or path.name.endswith(".safetensors"):
        return load_archive(path)
    with zipfile.ZipFile(path) as archive:
        mappable = all(entry.compress_type == zipfile.ZIP_STORED for entry in archive.infolist())
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=mappable)
    except pickle.UnpicklingError:  # training state beside the weights
        return load_archive(path)


def _parse_pickle(path: Path) -> object:
    try:
        return load_legacy(path)
    except EOFError as error:
        raise FreesamError(_TRUNCATED) from error
