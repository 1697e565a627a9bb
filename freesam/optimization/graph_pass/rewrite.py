"""`fuse_attention`: the pass on a model that torch.export has traced."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule
from torch.utils._pytree import tree_leaves, tree_map_only

from freesam.optimization.graph_pass.fuse import fuse


def fuse_attention(
    model: Callable[..., Any], example_inputs: Tensor | Sequence[Any] | Mapping[str, Any]
) -> GraphModule:
    """Traces `model` and gives a module that runs its attention on the flash kernel.

    `model` is a module or a function, and is not modified. `example_inputs` is one tensor, a tuple of
    positional arguments or a dict of keyword arguments. The result takes inputs of the same shapes, dtypes
    and devices, and shares the memory of the model's weights. Its `attention_report` tells what was fused,
    and what was left and why.

    The kernel has no backward pass. The result's parameters are therefore frozen, unless the model is being
    trained or an example input requires a gradient: then every attention is left alone.
    """
    if not callable(model):
        raise TypeError(f"model must be a module or a function, not {type(model).__name__}")
    args, kwargs = _arguments(example_inputs)
    root = model if isinstance(model, nn.Module) else _Function(model)
    reason = _gradient_reason(root, (args, kwargs))

    module = torch.export.export(root, args, kwargs, strict=False).module()
    assert isinstance(module, GraphModule)
    for part in module.modules():
        if isinstance(part, GraphModule):
            part.graph.eliminate_dead_code()  # weights that a layer returns and its caller drops
    report = fuse(module, lambda _: reason)
    if reason is None:
        _freeze(module)
    if not any(part.training for part in root.modules()):
        # torch.export makes both methods raise, which would break `eval()` on any module that holds this one.
        for method in ("train", "eval"):
            vars(module).pop(method, None)
        module.eval()
    vars(module)["attention_report"] = report
    report.log()
    return module


class _Function(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function
        self.training = False
        # The module behind a method such as `model.forward_features`: its weights and its mode count.
        self.owner = getattr(function, "__self__", None)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


def _arguments(inputs: object) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """(args, kwargs), with no tensor in them twice: the tracer would merge two such arguments."""
    if isinstance(inputs, Tensor):
        inputs = (inputs,)
    if not isinstance(inputs, tuple | list | Mapping):
        raise TypeError(f"example_inputs must be a tensor, a tuple or a dict, not {type(inputs).__name__}")

    def distinct(tensor: Tensor) -> Tensor:
        return tensor.detach().requires_grad_(tensor.requires_grad)

    if isinstance(inputs, Mapping):
        return (), tree_map_only(Tensor, distinct, dict(inputs))
    return tree_map_only(Tensor, distinct, tuple(inputs)), {}


def _gradient_reason(model: nn.Module, inputs: Any) -> str | None:
    """Why gradients seem to be needed. Grad mode alone is no evidence, since it is torch's default."""
    if not torch.is_grad_enabled():
        return None
    if any(isinstance(leaf, Tensor) and leaf.requires_grad for leaf in tree_leaves(inputs)):
        return "an example input requires a gradient, and the kernel has no backward pass"
    if any(part.training and p.requires_grad for part in model.modules() for p in part.parameters(False)):
        return "training needs gradients, and the kernel has no backward pass; call model.eval() first"
    return None


def _freeze(module: nn.Module) -> None:
    """Give the module frozen parameters of its own over the same memory, so the model's stay trainable."""
    copies = {id(p): nn.Parameter(p.detach(), requires_grad=False) for p in module.parameters()}
    for path, parameter in list(module.named_parameters(remove_duplicate=False)):
        owner, _, name = path.rpartition(".")
        setattr(module.get_submodule(owner), name, copies[id(parameter)])
