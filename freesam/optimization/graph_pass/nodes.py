"""Reads a node in the same way whether torch.export (ATen operators) or Dynamo (Python calls) made it."""

import inspect
import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

_CASTS = {"to", "_to_copy", "type", "type_as", "float", "half", "bfloat16"}
_AUGMENTED = {
    f"i{name}": name
    for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor")
} | {"ilshift": "lshift", "irshift": "rshift"}


def _spelling(node: Node) -> str:
    if node.op == "call_method":
        return str(node.target)
    if node.op != "call_function":
        return ""
    if node.target is getattr:
        return str(node.args[1])
    name = getattr(node.target, "__name__", "").split(".")[0]
    home = getattr(node.target, "__module__", None) or "torch"
    if home.startswith("torch._ops.") and home != "torch._ops.aten":
        return f"{home.removeprefix('torch._ops.')}::{name}"  # someone's own `softmax` may do anything
    return name if home.split(".")[0] in ("torch", "_operator") else f"{home}::{name}"


def kind(node: Node) -> str:
    """The operation's name: `x.mul_(2)`, `x *= 2` and `aten.mul.Tensor` are all "mul"."""
    name = _spelling(node)
    return _AUGMENTED.get(name, name.removesuffix("_"))


def argument(node: Node, position: int, *names: str, default: Any = None) -> Any:
    if position < len(node.args):
        return node.args[position]
    return next((node.kwargs[name] for name in names if name in node.kwargs), default)


def source(node: Node) -> Any:
    """The first argument."""
    return argument(node, 0, "input", "self")


def value(item: Any) -> Any:
    """What the tracer saw at a node, such as a fake tensor. Anything but a node is its own value."""
    return item.meta.get("val", item.meta.get("example_value")) if isinstance(item, Node) else item


def is_tensor(item: Any) -> bool:
    return isinstance(item, Node) and isinstance(value(item), Tensor)


def number(item: Any) -> float | None:
    """The value of a scalar that is known while tracing. Dynamo guards on one that is symbolic."""
    seen = value(item)
    if isinstance(seen, torch.SymInt | torch.SymFloat):
        return None if has_free_unbacked_symbols(seen) else float(seen)
    return float(seen) if isinstance(seen, int | float) else None


def updates_source(node: Node) -> bool:
    """Whether the node overwrites its first argument and returns it."""
    name = _spelling(node)
    if name in _AUGMENTED:
        return is_tensor(source(node))
    return name.endswith("_") and not name.endswith("__") and node.target not in (operator.and_, operator.or_)


def may_write(node: Node) -> bool:
    """Whether the node may change a tensor that exists already, or the gradient mode."""
    name = _spelling(node)
    if updates_source(node) or name in ("setitem", "_set_grad_enabled") or "out" in node.kwargs:
        return True
    if schema := getattr(node.target, "_schema", None):
        return bool(schema.is_mutable)
    if node.op == "call_module" or "::" in name or any(_is_subgraph(n) for n in node.all_input_nodes):
        return True
    if inspect.isfunction(node.target):
        names = list(inspect.signature(node.target).parameters)
        return "inplace" in names and bool(argument(node, names.index("inplace"), "inplace"))
    return name.startswith(("__i", "__set", "triton_kernel_wrapper"))


def _is_subgraph(node: Node) -> bool:
    return node.op == "get_attr" and not is_tensor(node)


def is_unused_query(node: Node) -> bool:
    """Whether the node only looks at a tensor's shape or dtype, and nothing uses the answer."""
    asks = kind(node) in ("_assert_tensor_metadata", "size", "sym_size", "shape", "getitem")
    return asks and not is_tensor(node) and all(is_unused_query(user) for user in node.users)


def readers(node: Node) -> list[Node]:
    return [user for user in node.users if not is_unused_query(user)]


def is_cast(node: Node) -> bool:
    """Whether the node converts between floating-point dtypes of 16 bits or more, on one device."""
    if kind(node) not in _CASTS or not is_tensor(node) or not is_tensor(source(node)):
        return False
    ends = value(source(node)), value(node)
    return ends[0].device == ends[1].device and all(t.is_floating_point() and t.itemsize > 1 for t in ends)


def scaling(node: Node) -> tuple[Node, float] | None:
    """(x, c) if the node is x * c, c * x or x / (1 / c) for a positive number c."""
    divides = kind(node) in ("div", "truediv", "divide", "true_divide")
    if not (divides or kind(node) in ("mul", "multiply")) or node.kwargs.get("rounding_mode"):
        return None
    x, other = source(node), argument(node, 1, "other")
    if not divides and not is_tensor(x):
        x, other = other, x
    factor = number(other)
    if not is_tensor(x) or factor is None or not 0 < factor < float("inf"):
        return None
    return x, 1 / factor if divides else factor


def permutation(node: Node) -> list[int] | None:
    """The argument of `permute` that does what the node does, if it only reorders axes."""
    name = kind(node)
    if not is_tensor(node) or not is_tensor(source(node)) or may_write(node):
        return None
    order = list(range(value(node).ndim))
    if name in ("T", "t", "numpy_T"):
        return order[::-1]
    if name == "permute":
        first = argument(node, 1, "dims")
        axes: Any = first if isinstance(first, list | tuple) else node.args[1:]
        return [order[axis] for axis in axes] if all(isinstance(axis, int) for axis in axes) else None
    if name in ("transpose", "swapaxes", "swapdims", "mT") and order:
        a, b = argument(node, 1, "dim0", "axis0", default=-2), argument(node, 2, "dim1", "axis1", default=-1)
        if isinstance(a, int) and isinstance(b, int):
            order[a], order[b] = order[b], order[a]
            return order
    return None
