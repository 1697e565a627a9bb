"""The pass itself: finds each attention in a graph, and replaces it or records why not."""

from collections.abc import Callable

from torch.fx import Graph, GraphModule, Node

from freesam.optimization.graph_pass import nodes
from freesam.optimization.graph_pass.attention import Attention, Unfusable, require_kernel
from freesam.optimization.graph_pass.replace import replace
from freesam.optimization.graph_pass.report import AttentionReport
from freesam.optimization.graph_pass.sdpa import read_sdpa
from freesam.optimization.graph_pass.written_out import read_written_out

_OPAQUE = {"multi_head_attention_forward", "_native_multi_head_attention", "_transformer_encoder_layer_fwd"}


def fuse(module: GraphModule, gradient_reason: Callable[[Node], str | None]) -> AttentionReport:
    """Rewrites `module` and its subgraphs in place.

    `gradient_reason` takes an attention's result, and returns a reason if its gradient is needed.
    """
    report = AttentionReport()
    for part in module.modules():
        if not isinstance(part, GraphModule):
            continue
        _follow_updates(part.graph)
        for node in list(part.graph.nodes):
            try:
                if (attention := _read(node)) is None:
                    continue
                require_kernel(attention)
                if reason := gradient_reason(attention.result.node):
                    raise Unfusable(reason)
            except Unfusable as refusal:
                report.left.append((_name(node), str(refusal)))
            else:
                report.fused.append(_name(node))
                replace(attention)
        part.graph.lint()
        part.recompile()
    return report


def _read(node: Node) -> Attention | None:
    name = nodes.kind(node)
    if name in _OPAQUE:
        raise Unfusable(f"it is hidden inside `{name}`")
    if name == "scaled_dot_product_attention" and nodes.is_tensor(node):
        return read_sdpa(node)
    if name in ("softmax", "_softmax", "special_softmax") and nodes.is_tensor(node):
        return read_written_out(node)
    return None


def _follow_updates(graph: Graph) -> None:
    """After `x.mul_(2)`, Dynamo goes on reading x. Read the update's result, the same tensor."""
    position = {node: index for index, node in enumerate(graph.nodes)}
    for node in graph.nodes:
        if nodes.updates_source(node) and nodes.kind(node) in ("mul", "div", "add", "masked_fill"):
            updated = nodes.source(node)
            for user in list(updated.users):
                if position[user] > position[node] and user.op != "output":
                    user.replace_input_with(updated, node)


def _name(node: Node) -> str:
    """The path of the module that made the node, or the node's own name if that is the model itself."""
    paths = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
    return paths[-1] if paths and paths[-1] else node.name
