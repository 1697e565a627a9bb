"""The `torch.compile` backend named "freesam": the pass, then Inductor for the rest of the graph."""

from collections.abc import Callable
from typing import Any

import torch
import torch._dynamo
import torch._inductor
from torch.fx import GraphModule, Node

from freesam.optimization.graph_pass.fuse import fuse
from freesam.optimization.graph_pass.nodes import value


def compile_graph(
    module: GraphModule,
    example_inputs: list[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    """Compiles one of Dynamo's graphs. `mode` and `options` are those of `torch.compile`."""
    report = fuse(module, _gradient_reason)
    if report.fused or report.left:  # between graph breaks, many graphs have no attention
        report.log()
    settings = {**torch._inductor.list_mode_options(mode or "default"), **(options or {})}
    return torch._inductor.compile(module, example_inputs, settings)


def _gradient_reason(result: Node) -> str | None:
    # A compiled model must train as the original does. Dynamo compiles again when the gradient mode changes.
    if value(result).requires_grad:
        return "its gradient may be needed, and the kernel has no backward pass; use torch.no_grad()"
    return None


def register() -> None:
    """Names the backend, unless the installed package's entry point does: torch refuses a second name."""
    if "freesam" not in torch.compiler.list_backends():
        torch._dynamo.register_backend(compile_graph, name="freesam")
