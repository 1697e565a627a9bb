"""`freesam.explain`: the kernel that each layer uses."""

import re
from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import nn

from freesam.errors import FreesamError
from freesam.kernels import dispatch
from freesam.kernels.backend import Backend, Shape
from freesam.layers.attention import FusedAttention
from freesam.layers.base import Layer, has_hooks
from freesam.layers.block import FusedBlock
from freesam.layers.linear import Int8Linear, Linear, precision_of
from freesam.layers.mlp import FusedMlp
from freesam.models.family import families


def explain(model: nn.Module) -> str:
    """A table of the kernel that each layer uses on its device, with the reason if it is not the fastest.

    model: from `load` or `optimize`. It is not run.
    """
    modules = dict(model.named_modules()) if isinstance(model, nn.Module) else {}
    ours = [module for module in modules.values() if isinstance(module, Linear)]
    if not ours:
        name = type(model).__name__
        raise FreesamError(f"this {name} has none of freesam's layers: use load or optimize first")
    device = ours[0].weight.device
    kernels, fallback = dispatch.choice(device)
    between = kernels.int8_activations if precision_of(model) == "int8" else None
    # Blocks with the same kernels share a row.
    groups: dict[tuple[str, str, str], list[str]] = defaultdict(list)
    for name, module in modules.items():
        for step, kernel in _steps(module, modules[name.rpartition(".")[0]], kernels, between):
            groups[re.sub(r"\b\d+\b", "{}", name, count=1), step, kernel] += re.findall(r"\b\d+\b", name)[:1]
    rows = [(name.format(_ranges(numbers)), *rest) for (name, *rest), numbers in groups.items()]
    if family := next((family for family in families() if family.owns(model)), None):
        reason = family.slow_decoder_reason(model)
        rows.append(("mask decoder", "fp32", f"torch: {reason}" if reason else kernels.explain("project")))
    notes = [f"It runs {fallback}."] if fallback else []
    if device.type == "cuda" and any(has_hooks(x) for x in model.children() if isinstance(x, Layer)):
        notes.append("A forward hook turns the CUDA graph off.")
    left = getattr(getattr(model, "freesam_report", None), "left", {})
    notes += [f"{name} was left as it was, because {reason}." for name, reason in left.items()]
    rows.insert(0, ("layer", "step", "kernel"))
    widths = [max(len(row[column]) for row in rows) for column in (0, 1)]
    table = [f"{name:<{widths[0]}}  {step:<{widths[1]}}  {kernel}" for name, step, kernel in rows]
    return "\n".join([f"{type(model).__name__} in {precision_of(model)} on {device}", *table, *notes])


def _steps(
    module: nn.Module, parent: nn.Module, kernels: Backend, between: torch.dtype | None
) -> Iterator[tuple[str, str]]:
    """between: the dtype that passes between layers, or None for that of their weights."""
    if isinstance(module, FusedAttention):
        dtype, head = module.qkv.weight.dtype, module.proj.in_features // module.num_heads
        if module.turns is not None or (module.rel_pos_h is None and module.window_size is None):
            yield "attention", kernels.explain("attention", Shape(dtype, head))
        elif module.is_fused(kernels, between or dtype):
            yield "window attention", _fused_attention(module, kernels)
        else:
            whole = not module.window_size
            shape = Shape(dtype, head, window=module.window(), whole_grid=whole, pooled=module.pooled)
            step = "window attention" if module.window_size else "global attention"
            yield (
                step,
                kernels.explain("window_attention" if module.rel_pos_h is None else "grid_attention", shape),
            )
    elif (
        isinstance(parent, FusedAttention)
        and module is parent.proj
        and (wide := parent.widened_proj(kernels, between or torch.float16))
    ):
        yield from _steps(wide, parent, kernels, between)
    elif isinstance(module, Int8Linear):
        shape = Shape(torch.int8, module.weight.shape[1], module.out_features)
        if isinstance(parent, FusedMlp) and module is parent.lin2:  # lin1 has quantized its input
            shape = shape._replace(inputs=module.in_features, grouped=True)
            yield "int8 matmul", kernels.explain("linear", shape)
            return
        yield "quantize", kernels.explain("quantize", shape._replace(inputs=module.in_features))
        kernel = "linear_quantize" if isinstance(parent, FusedMlp) else "linear"
        yield "int8 matmul", kernels.explain(kernel, shape)
    elif isinstance(module, Linear) and (fused := _fused_step(module, parent, kernels, between)):
        yield f"{precision_of(module)} {fused[0]}", fused[1]
    elif isinstance(module, Linear):
        shape = Shape(module.weight.dtype, module.in_features, module.out_features, rows=between)
        yield f"{precision_of(module)} matmul", kernels.explain("linear", shape)


def _fused_step(
    layer: Linear, parent: nn.Module, kernels: Backend, between: torch.dtype | None
) -> tuple[str, str] | None:
    """The step and the kernel, if a float layer runs in one of those for narrow rows."""
    dtype, is_qkv = between or layer.weight.dtype, layer is getattr(parent, "qkv", None)
    if isinstance(parent, FusedMlp):
        shape = Shape(layer.weight.dtype, parent.lin1.in_features, parent.lin1.out_features)
        return ("MLP", kernels.explain("mlp", shape)) if parent.is_narrow(kernels, dtype) else None
    if is_qkv and isinstance(parent, FusedAttention) and parent.is_fused(kernels, dtype):
        return "norm and matmul", _fused_attention(parent, kernels)
    if (is_qkv or isinstance(parent, FusedBlock)) and layer.is_narrow(kernels, dtype):
        return "norm and matmul", kernels.explain("norm_linear")
    return None


def _fused_attention(layer: FusedAttention, kernels: Backend) -> str:
    head = layer.proj.in_features // layer.num_heads
    return kernels.explain("norm_attention", Shape(layer.qkv.weight.dtype, head, layer.qkv.in_features))


def _ranges(numbers: list[str]) -> str:
    """As in {0-1,3}."""
    values = [int(number) for number in numbers]
    starts, ends = ([n for n in values if n + step not in values] for step in (-1, 1))
    text = ",".join(str(a) if a == b else f"{a}-{b}" for a, b in zip(starts, ends, strict=True))
    return text if len(values) == 1 else f"{{{text}}}"
