"""Labels the axes of a matmul, so that matmul, bmm and einsum all look like einsum."""

from dataclasses import dataclass

from torch.fx import Node

from freesam.optimization.graph_pass.nodes import argument, is_tensor, kind, source, value

MATMULS = {"matmul", "linalg_matmul", "bmm", "mm", "einsum"}
_SPARE = "".join(map(chr, range(0x3B1, 0x3F1)))  # Greek: einsum's own labels are ASCII


@dataclass(frozen=True)
class Labelled:
    """A tensor with a letter for each of its axes."""

    node: Node
    axes: str


@dataclass(frozen=True)
class Matmul:
    """A matmul that sums over exactly one axis, `summed`."""

    left: Labelled
    right: Labelled
    axes: str
    summed: str


def _batch(count: int) -> str:
    """Labels for leading axes, which broadcasting aligns from the right."""
    return _SPARE[:count][::-1]


def read_matmul(node: Node) -> Matmul | None:
    if kind(node) == "einsum":
        equation, *operands = node.args or (None,)
        if len(operands) == 1 and isinstance(operands[0], list | tuple):
            operands = list(operands[0])
    elif kind(node) in MATMULS:
        equation, operands = "...ij,...jk->...ik", [source(node), argument(node, 1, "other", "mat2")]
    else:
        return None
    tensors = [item for item in (*operands, node) if isinstance(item, Node) and is_tensor(item)]
    if not isinstance(equation, str) or len(operands) != 2 or len(tensors) != 3:
        return None
    inputs, arrow, result = equation.replace(" ", "").partition("->")
    if not arrow:
        result = "..." + "".join(sorted(c for c in inputs if c.isalpha() and inputs.count(c) == 1))
    labels = []
    for term, tensor in zip((*inputs.split(","), result), tensors, strict=True):
        rank = value(tensor).ndim
        axes = term.replace("...", _batch(max(0, rank - len(term) + 3)))
        if not len(set(axes)) == len(axes) == rank:
            return None
        labels.append(axes)
    left, right, axes = labels
    summed = set(left + right) - set(axes)
    if len(summed) != 1 or not summed <= set(left) & set(right):
        return None
    return Matmul(Labelled(tensors[0], left), Labelled(tensors[1], right), axes, summed.pop())
