"""Recognizes a mask that hides nothing. transformers builds one whenever it is exported without a mask, and
before torch 2.14 also when it is compiled."""

from operator import attrgetter
from typing import Any

import torch
from torch.fx import Node, map_arg

from freesam.optimization.graph_pass import nodes

# Each gives the same tensor on every call. Random and uninitialized tensors are not among them.
_FACTORIES = {"arange", "full", "ones", "scalar_tensor", "tensor", "zeros"}
# Dynamo's calls have no tags that mark them as random. These are known to be deterministic.
_PLAIN_CALLS = _FACTORIES | {"add", "expand", "ge", "getitem", "repeat", "to", "where"}


def hides_nothing(mask: Any) -> bool:
    """Whether the graph makes `mask` from constants alone, and it is all True or adds only zeros."""
    recipe = _recipe(mask) if nodes.is_tensor(mask) else None
    if recipe is None or _may_change(recipe):
        return False
    steps: dict[Node, Any] = {}
    for node in recipe:
        if _is_literal(node):
            steps[node] = attrgetter(str(node.target))(node.graph.owning_module)
        else:
            call = node.target if callable(node.target) else getattr(torch.Tensor, node.target)
            steps[node] = call(*map_arg(node.args, steps.get), **map_arg(node.kwargs, steps.get))
    made = steps[mask]
    return bool(made.all() if made.dtype == torch.bool else not made.any())


def _is_literal(node: Node) -> bool:
    """Whether this is how torch.export stores a `torch.tensor(...)` in the model's code."""
    return node.op == "get_attr" and all(nodes.kind(user) == "lift_fresh_copy" for user in node.users)


def _recipe(node: Node) -> list[Node] | None:
    """The steps that compute `node`, in order, or None if it depends on an input, a weight or randomness."""
    pending, seen = [node], {node}
    for step in pending:
        if _is_literal(step):
            continue
        tags = getattr(step.target, "tags", None)
        if tags is None and not (nodes.is_tensor(step) and nodes.kind(step) in _PLAIN_CALLS):
            return None
        if torch.Tag.nondeterministic_seeded in (tags or ()) or "empty" in nodes.kind(step):
            return None
        if not step.all_input_nodes and (nodes.kind(step) not in _FACTORIES or nodes.value(step).is_meta):
            return None
        pending += [item for item in step.all_input_nodes if item not in seen]
        seen.update(step.all_input_nodes)
    return [step for step in node.graph.nodes if step in seen]


def _may_change(tensors: list[Node]) -> bool:
    """Whether anything may write to these tensors, or to a view of one."""
    pending, seen = list(tensors), set(tensors)
    for node in pending:
        # torch.export follows a literal with `detach_`, which is in place but changes no value.
        if nodes.may_write(node) and nodes.kind(node) != "detach":
            return True
        for user in node.users:
            is_new_tensor = nodes.kind(user) in ("add", "scaled_dot_product_attention")
            if user not in seen and (nodes.may_write(user) or not is_new_tensor):
                seen.add(user)
                pending.append(user)
    return False
