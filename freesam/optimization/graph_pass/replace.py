"""Puts the flash operator in the place of an attention."""

import operator
from typing import Any

import torch
from torch.fx import Node

import freesam.kernels.ops  # noqa: F401  (registers the operator)
from freesam.optimization.graph_pass import nodes
from freesam.optimization.graph_pass.attention import Attention, Operand
from freesam.optimization.graph_pass.nodes import value

aten = torch.ops.aten


def replace(attention: Attention) -> None:
    old = attention.result.node
    graph, rank = old.graph, len(attention.result.order)

    def call(target: Any, *args: Any) -> Node:
        return graph.call_function(target, args)

    def permute(node: Node, order: list[int]) -> Node:
        return node if order == sorted(order) else call(aten.permute.default, node, order)

    def arranged(operand: Operand) -> Node:
        node = permute(operand.node, operand.order)
        same = value(operand.node).dtype == attention.dtype
        return node if same else call(aten.to.dtype, node, attention.dtype)

    def four_axes(node: Node) -> Node:
        for _ in range(4 - rank):
            node = call(aten.unsqueeze.default, node, -3)
        return call(aten.flatten.using_ints, node, 0, -4) if rank > 4 else node

    with graph.inserting_before(old):
        q, k, v = (arranged(operand) for operand in (attention.q, attention.k, attention.v))
        inputs = (*map(four_axes, (q, k, v)), attention.scale, attention.causal)
        new = call(operator.getitem, call(torch.ops.freesam.flash_attn.default, *inputs), 0)
        if rank != 4:
            new = call(aten.reshape_as.default, new, q)
        if value(old).dtype != attention.dtype:
            new = call(aten.to.dtype, new, value(old).dtype)
        # `contiguous` costs nothing when the kernel wrote in this order already, which is the usual case.
        layout = _layout(old)
        new = permute(new, [attention.result.order.index(axis) for axis in layout])
        new = permute(call(aten.contiguous.default, new), [layout.index(axis) for axis in range(rank)])
    new.meta.update(old.meta)
    old.replace_all_uses_with(new)
    _erase(old, keep={operand.node for operand in (attention.q, attention.k, attention.v)})


def _layout(result: Node) -> list[int]:
    """The order in memory, outermost axis first, that keeps every later `view` of the result valid.

    That is the order it had, unless the model goes straight on to copy it into another.
    """
    node, order = result, list(range(value(result).ndim))
    while len(readers := nodes.readers(node)) == 1 and nodes.source(readers[0]) is node:
        node = readers[0]
        if axes := nodes.permutation(node):
            order = [order[axis] for axis in axes]
        elif nodes.kind(node) in ("contiguous", "reshape", "flatten") and value(node).is_contiguous():
            return order
        else:
            break
    return sorted(range(len(order)), key=value(result).stride, reverse=True)


def _erase(node: Node, keep: set[Node]) -> None:
    """Removes an unused tensor and those that only fed it.

    `eliminate_dead_code` would also remove in-place method calls from Dynamo's graphs.
    """
    if node in keep or node.op in ("placeholder", "get_attr") or nodes.readers(node):
        return
    source = nodes.source(node)
    inputs = [item for item in node.all_input_nodes if nodes.is_tensor(item)]
    if nodes.kind(node) in ("to", "type_as", "view_as", "reshape_as"):
        inputs = [source]  # the other tensor only supplies its dtype or shape
    _erase_with_users(node)
    keep.add(node)
    for item in inputs:
        _erase(item, keep)


def _erase_with_users(node: Node) -> None:
    for user in list(node.users):
        _erase_with_users(user)
    node.graph.erase_node(node)
