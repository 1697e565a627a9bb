"""Argument checks that run before a kernel reads memory. Every message names the argument."""

from collections.abc import Collection

import torch
from torch import Tensor

from freesam.errors import FreesamError

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
# torch is retiring its tracer piece by piece.
is_tracing = getattr(torch.jit, "is_tracing", lambda: False)


def _names(dtypes: Collection[torch.dtype]) -> str:
    return " or ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)


def refuse_gradient(name: str, tensor: Tensor) -> None:
    if tensor.requires_grad and torch.is_grad_enabled():
        raise FreesamError(
            f"{name} needs a gradient, and freesam's kernels have no backward pass: "
            "detach it, or call under torch.no_grad()"
        )


def refuse_tracing() -> None:
    """The kernels take addresses and sizes, which a tracer does not record and turns into tensors."""
    if is_tracing():
        raise FreesamError(
            "freesam's kernels cannot be traced or exported to ONNX: export the original float model, "
            "or only the prompt encoder and mask decoder (freesam.utils.onnx.SamOnnxModel)"
        )


def tensors(**arguments: object) -> None:
    """Each argument is a dense tensor that needs no gradient."""
    for name, value in arguments.items():
        if not isinstance(value, Tensor):
            raise FreesamError(f"{name} must be a tensor, not {type(value).__name__}")
        if value.layout is not torch.strided or value.is_nested:
            raise FreesamError(f"{name} must be a dense tensor, not a sparse or nested one")
        if value.requires_grad:
            refuse_gradient(name, value)


def axes(name: str, tensor: Tensor, form: str, *counts: int) -> None:
    if tensor.dim() not in counts:
        raise FreesamError(f"{name} must have the shape {form}, not {list(tensor.shape)}")


def dtype(name: str, tensor: Tensor, allowed: Collection[torch.dtype]) -> None:
    if tensor.dtype not in allowed:
        raise FreesamError(f"{name} must have the dtype {_names(allowed)}, not {_names([tensor.dtype])}")


def same(what: str, name: str, value: object, other: str, wanted: object) -> None:
    if value != wanted:
        raise FreesamError(f"{name} must have the {what} of {other}, {wanted}, not {value}")
