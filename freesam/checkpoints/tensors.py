"""Reading the tensors of a safetensors or torch file, memory-mapped, without running any code from it."""

import pickle
from pathlib import Path

import torch
from safetensors.torch import load_file

from freesam.errors import FreesamError, first_line

Tensors = dict[str, torch.Tensor]


def read_tensors(path: Path) -> Tensors:
    """The file's named tensors, on the CPU. Its first bytes decide the format, not its name."""
    try:
        content = _parse(path)
    except pickle.UnpicklingError as error:
        raise FreesamError("the pickle is damaged, or holds more than tensors and may run code") from error
    except Exception as error:  # the parsers raise anything from KeyError to their own types
        raise FreesamError(f"cannot read the checkpoint: {first_line(error)}") from error
    if not isinstance(content, dict) or not all(
        isinstance(name, str) and isinstance(tensor, torch.Tensor) for name, tensor in content.items()
    ):
        raise FreesamError("the file holds something other than a plain state dict")
    return content


def _parse(path: Path) -> object:
    with path.open("rb") as file:
        head = file.read(9)
    if head[8:] == b"{":  # eight bytes of length, then a JSON header
        return load_file(path)
    zipped = head.startswith(b"PK")
    if zipped or head.startswith(b"\x80"):  # a bare pickle is torch's older format, which cannot be mapped
        return torch.load(path, map_location="cpu", weights_only=True, mmap=zipped)
    raise ValueError("it is neither a safetensors nor a PyTorch file")
