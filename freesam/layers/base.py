"""What all of freesam's modules share: fixed dtypes, caches that follow the weights, and no gradients."""

from collections.abc import Callable, Hashable, Iterator
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, nn

from freesam.errors import FreesamError
from freesam.kernels.operands import Norm

T = TypeVar("T")
M = TypeVar("M", bound=nn.Module)


def stamp(tensor: Tensor) -> tuple[int, int]:
    """Changes when the tensor is replaced or written to (torch does not count writes in inference mode)."""
    return tensor.data_ptr(), 0 if tensor.is_inference() else tensor._version


def frozen(tensor: Tensor, dtype: torch.dtype = torch.float32) -> nn.Parameter:
    """A parameter that is an ordinary tensor, even if the original was made in inference mode."""
    with torch.inference_mode(False):
        values = tensor.detach().to(dtype, copy=tensor.is_inference())
        return nn.Parameter(values.contiguous(), requires_grad=False)


def freeze(module: M) -> M:
    """Give a convolution or a norm `frozen` fp32 parameters, in place."""
    for name, parameter in list(module.named_parameters(recurse=False)):
        setattr(module, name, frozen(parameter))
    return module


def norm_of(module: nn.Module) -> Norm:
    """The kernels' view of a LayerNorm, a LayerNorm2d or an RMSNorm."""
    parts: Any = module
    return Norm(parts.weight, None if isinstance(module, nn.RMSNorm) else parts.bias, parts.eps)


def walk(module: nn.Module) -> list[nn.Module]:
    """`module.modules()`, several times as fast: this runs for every image."""
    found = [module]
    for parent in found:
        found.extend(child for child in parent._modules.values() if child is not None)
    return found


def tensors_of(modules: list[nn.Module]) -> Iterator[Tensor]:
    for module in modules:
        for tensor in (*module._parameters.values(), *module._buffers.values()):
            if tensor is not None:
                yield tensor


def is_hooked(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def has_hooks(module: nn.Module) -> bool:
    """Whether a submodule has a forward hook, which a CUDA graph would never fire."""
    return any(part._forward_hooks or part._forward_pre_hooks for part in walk(module)[1:])


class Layer(nn.Module):
    """A module whose tensors keep their dtypes: `.half()` and `.float()` would ruin scales and norms."""

    def __init__(self) -> None:
        # Not super(): a subclass that also derives from another library's module takes that one's
        # finished parts, and must not run its constructor.
        nn.Module.__init__(self)
        self.cache: dict[Hashable, Any] = {}

    def derived(self, key: Hashable, build: Callable[[], T], *sources: Tensor) -> T:
        """`build()`, kept until one of `sources` changes. It is never saved, copied or moved."""
        stamps = [stamp(source) for source in sources]
        entry = self.cache.get(key)
        if entry is None or entry[0] != stamps:
            with torch.inference_mode(False), torch.no_grad():
                # Holding the sources keeps another tensor from taking their address.
                entry = self.cache[key] = (stamps, build(), [source.detach() for source in sources])
        return entry[1]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def keep_dtype(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            if result.dtype != tensor.dtype:
                result = tensor.to(result.device)
            if result is not tensor:
                self.cache.clear()
            return result

        with torch.inference_mode(False):
            return super()._apply(keep_dtype, recurse)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        # Torch would cast float weights to int8 zeros. Check submodules too, before anything is copied.
        for name, own in self.state_dict(prefix=prefix).items():
            given = state_dict.get(name)
            if isinstance(given, Tensor) and given.is_floating_point() != own.is_floating_point():
                raise FreesamError(
                    f"{name} is {given.dtype} in the state dict and {own.dtype} in the model: "
                    "give the checkpoint to freesam.load, or load the weights before freesam.optimize"
                )
        self.cache.clear()
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "cache": {}}
