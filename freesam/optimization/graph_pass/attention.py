"""An attention found in a graph, and the kernel's requirements for it."""

from dataclasses import dataclass

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from freesam.kernels import dispatch
from freesam.optimization.graph_pass.nodes import value

MASKED = "a mask or a bias is applied to the scores"
DROPOUT = "dropout is active; call model.eval() first"
BROADCAST = "the heads or the batch are grouped or broadcast"


class Unfusable(Exception):
    """This is attention, but the kernel cannot do it. The message says why."""


@dataclass(frozen=True)
class Operand:
    """`node.permute(order)` is [..., tokens, D]."""

    node: Node
    order: list[int]

    @property
    def shape(self) -> list[int]:
        return [value(self.node).shape[axis] for axis in self.order]


@dataclass(frozen=True)
class Attention:
    q: Operand
    k: Operand
    v: Operand
    result: Operand
    dtype: torch.dtype  # what the kernel computes in
    scale: float
    causal: bool


def require_known_shapes(*nodes: Node) -> None:
    if any(has_free_unbacked_symbols(value(node).shape) for node in nodes):
        raise Unfusable("a shape depends on the data")


def require_kernel(attention: Attention) -> None:
    q, k, v = attention.q.shape, attention.k.shape, attention.v.shape
    device = value(attention.result.node).device
    if device.type != "cpu" and (reason := dispatch.unsupported_reason(device)):
        raise Unfusable(reason)
    if device.type != "cpu" and not dispatch.backend(device).uses_triton:
        raise Unfusable("freesam's kernels do not run with this Triton on this GPU")
    if attention.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        raise Unfusable(f"the dtype is {attention.dtype}, and the kernel takes fp32, fp16 and bf16")
    if not q[:-2] == k[:-2] == v[:-2] or q[-1] != k[-1] or k[-2] != v[-2]:
        raise Unfusable(BROADCAST)
    if k[-1] != v[-1]:
        raise Unfusable(f"the head size is {int(k[-1])} for the keys and {int(v[-1])} for the values")
    if not 8 <= q[-1] <= 256:
        raise Unfusable(f"the head size is {int(q[-1])}, and the kernel takes 8 to 256")
    if any(size == 0 for size in (*q, *k)):
        raise Unfusable("a tensor is empty")
    if not 0 < attention.scale < float("inf"):
        raise Unfusable(f"the scale is {attention.scale}, and the kernel takes a positive one")
