"""Reads softmax(q @ k^T * scale) @ v, outwards from the softmax."""

import math
from collections.abc import Callable, Iterable
from itertools import pairwise

import torch
from torch.fx import Node

from freesam.optimization.graph_pass import nodes
from freesam.optimization.graph_pass.attention import (
    BROADCAST,
    DROPOUT,
    MASKED,
    Attention,
    Operand,
    Unfusable,
    require_known_shapes,
)
from freesam.optimization.graph_pass.masks import hides_nothing
from freesam.optimization.graph_pass.matmuls import MATMULS, Labelled, Matmul, read_matmul
from freesam.optimization.graph_pass.nodes import argument, is_tensor, kind, value

_RESHAPES = {"view", "reshape", "flatten", "unflatten", "view_as", "reshape_as"}
_MASKS = {"add", "sub", "masked_fill", "where", "baddbmm"}
_SCALINGS = {"mul", "multiply", "div", "truediv", "divide", "true_divide"}
# A softmax that is further from a matmul than this, or has a layer in between, belongs to something else.
_FURTHEST = 10
_LAYERS = {"linear", "conv1d", "conv2d", "conv3d", "layer_norm", "softmax", "scaled_dot_product_attention"}


def read_written_out(softmax: Node) -> Attention | None:
    """The attention around this softmax, or None if it is not between two matmuls."""
    before = _path_to_matmul(softmax, lambda node: node.all_input_nodes)
    after = _path_to_matmul(softmax, lambda node: node.users)
    if not before or not after:
        return None
    chain = before[::-1] + after[1:]
    if kind(chain[0]) == "baddbmm":
        raise Unfusable(MASKED)
    first, last = read_matmul(chain[0]), read_matmul(chain[-1])
    if first is None or last is None:
        raise Unfusable("the scores or the output do not come from a plain matmul")
    require_known_shapes(first.left.node, first.right.node, last.left.node, last.right.node)

    # A bias comes first, since it is the better reason to give for the reshapes that surround it.
    steps = sorted(pairwise(chain[:-1]), key=lambda step: kind(step[1]) not in _MASKS)
    scale = math.prod(_factor(a, b, on_scores=b in before) for a, b in steps if b is not softmax)
    if last.left.node is last.right.node or any(len(nodes.readers(node)) > 1 for node in chain[:-1]):
        raise Unfusable("the attention weights or the scores are used again")
    q, k, v, result = _operands(chain, softmax, first, last)

    # The kernel runs where the last matmul stood, so it reads q and k later than the model did.
    undisturbed = _since_last_write(chain)
    if chain[0] not in undisturbed:
        raise Unfusable("a tensor may be modified in place between the two matmuls")
    (q, on_q), (k, on_k) = _unwrap(q, undisturbed), _unwrap(k, undisturbed)
    dtype = value(result.node).dtype
    if any(value(operand.node).dtype != dtype for operand in (q, k)):
        dtype = torch.promote_types(value(chain[0]).dtype, dtype)
    return Attention(q, k, v, result, dtype, scale * on_q * on_k, causal=False)


def _path_to_matmul(start: Node, neighbours: Callable[[Node], Iterable[Node]]) -> list[Node] | None:
    """The shortest path from `start` to a matmul, among tensors that are as large as the scores."""
    size = str(value(start).numel())  # compared as text, which puts no guard on a symbolic size
    paths, seen = [[start]], {start}
    for path in paths:
        for node in neighbours(path[-1]):
            if node in seen or not is_tensor(node) or kind(node) in _LAYERS:
                continue
            seen.add(node)
            fits = str(value(node).numel()) == size
            if kind(node) in MATMULS | {"baddbmm"} and (fits or node in path[-1].users):
                return [*path, node]
            if fits and len(path) < _FURTHEST:
                paths.append([*path, node])
    return None


def _factor(previous: Node, node: Node, *, on_scores: bool) -> float:
    """What one step between the matmuls multiplies by. Any other effect rules the kernel out."""
    name = kind(node)
    if on_scores and (scaled := nodes.scaling(node)):
        return scaled[1]
    if on_scores and name in _MASKS:
        if name == "add" and nodes.source(node) is previous and hides_nothing(argument(node, 1, "other")):
            return 1.0  # a mask of all True adds 1 to every score, which the softmax ignores too
        raise Unfusable(MASKED)
    if on_scores and name in _SCALINGS and len(node.all_input_nodes) > 1:
        raise Unfusable("the scale is a tensor")
    if nodes.source(node) is previous:
        if name == "dropout":
            active = argument(node, 2, "training", "train", default=True)
            if active and nodes.number(argument(node, 1, "p")) != 0:
                raise Unfusable(DROPOUT)
            return 1.0
        if name in ("contiguous", "clone") or nodes.is_cast(node):
            return 1.0
        old, new = value(previous), value(node)
        if name in _RESHAPES and old.shape[-2:] == new.shape[-2:] and old.dtype == new.dtype:
            return 1.0
    raise Unfusable(f"the {'scores' if on_scores else 'attention weights'} pass through `{name}`")


def _operands(chain: list[Node], softmax: Node, first: Matmul, last: Matmul) -> list[Operand]:
    """q, k, v and the result, from the parts that the axes of the scores play in each matmul."""
    weights, v = (last.left, last.right) if last.left.node is chain[-2] else (last.right, last.left)
    if value(chain[0]).shape != value(weights.node).shape:
        raise Unfusable("the scores change their shape between the two matmuls")
    axis, rank = argument(softmax, 1, "dim"), value(softmax).ndim
    keys = weights.axes.index(last.summed) - len(weights.axes)  # from the right, as reshapes keep those
    reshaped = any(kind(node) in _RESHAPES for node in chain)
    if not isinstance(axis, int) or axis % rank - rank != keys or (reshaped and keys < -2):
        raise Unfusable("the softmax is not over the keys")
    q, k = (first.left, first.right) if first.axes[keys] in first.right.axes else (first.right, first.left)
    queries = [i for i, label in enumerate(first.axes) if label not in k.axes]
    width = "".join(label for label in v.axes if label not in weights.axes)
    if len(queries) != 1 or len(width) != 1:
        raise Unfusable(BROADCAST)
    batch = [i for i in range(len(first.axes)) if i not in (queries[0], keys % len(first.axes))]

    def arrange(tensor: Labelled, scores: str, tokens: int, channels: str) -> Operand:
        wanted = [*(scores[i] for i in batch), scores[tokens], channels]
        if sorted(wanted) != sorted(tensor.axes):
            raise Unfusable(BROADCAST)
        return Operand(tensor.node, [tensor.axes.index(label) for label in wanted])

    return [
        arrange(q, first.axes, queries[0], first.summed),
        arrange(k, first.axes, keys, first.summed),
        arrange(v, weights.axes, keys, width),
        arrange(Labelled(chain[-1], last.axes), weights.axes, queries[0], width),
    ]


def _since_last_write(chain: list[Node]) -> set[Node]:
    """The nodes before the chain's end whose inputs still hold the same values there."""
    found, node = set(), chain[-1]
    while node.op != "root" and (node in chain or not nodes.may_write(node)):
        found.add(node)
        node = node.prev
    return found


def _unwrap(operand: Operand, undisturbed: set[Node]) -> tuple[Operand, float]:
    """Looks through the transposes, scales and casts to fp32 on q or k, which the kernel does for free."""
    node, order, scale = operand.node, operand.order, 1.0
    while node in undisturbed:
        if axes := nodes.permutation(node):
            node, order = nodes.source(node), [axes[axis] for axis in order]
        elif (scaled := nodes.scaling(node)) and value(scaled[0]).dtype == value(node).dtype:
            node, scale = scaled[0], scale * scaled[1]
        elif nodes.is_cast(node) and value(nodes.source(node)).itemsize < value(node).itemsize:
            node = nodes.source(node)
        else:
            break
    return Operand(node, order), scale
