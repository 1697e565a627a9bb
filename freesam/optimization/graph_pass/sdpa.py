"""Reads a call of `scaled_dot_product_attention`."""

from torch.fx import Node

from freesam.optimization.graph_pass.attention import (
    DROPOUT,
    MASKED,
    Attention,
    Operand,
    Unfusable,
    require_known_shapes,
)
from freesam.optimization.graph_pass.masks import hides_nothing
from freesam.optimization.graph_pass.nodes import argument, number, value


def read_sdpa(node: Node) -> Attention:
    inputs = [argument(node, position, name) for position, name in enumerate(("query", "key", "value"))]
    if any(value(item).is_nested for item in inputs):
        raise Unfusable("the tensors are nested")
    require_known_shapes(*inputs)
    if number(argument(node, 4, "dropout_p", default=0.0)) != 0:
        raise Unfusable(DROPOUT)
    mask = argument(node, 3, "attn_mask")
    if mask is not None and not hides_nothing(mask):
        raise Unfusable(MASKED)
    causal = argument(node, 5, "is_causal", default=False)
    if not isinstance(causal, bool):
        raise Unfusable("is_causal is computed at run time")
    given = argument(node, 6, "scale")
    scale = max(1, int(value(inputs[0]).shape[-1])) ** -0.5 if given is None else number(given)
    if scale is None:
        raise Unfusable("the scale is a tensor")
    q, k, v, result = (Operand(item, list(range(value(item).ndim))) for item in (*inputs, node))
    return Attention(q, k, v, result, value(node).dtype, scale, causal)
