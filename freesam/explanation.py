"""`freesam.explain`: the kernel that each layer uses."""

import math
import re
from collections import defaultdict

import torch
from segment_anything.modeling import PromptEncoder
from torch import nn

from freesam.errors import FreesamError
from freesam.kernels import dispatch
from freesam.kernels.backend import Backend, Shape
from freesam.layers.base import Layer, walk
from freesam.layers.block import FusedBlock
from freesam.layers.linear import Linear, precision_of
from freesam.layers.steps import BlockSteps
from freesam.models.family import families
from freesam.optimization.known import is_customised


def explain(model: nn.Module) -> str:
    """A table of the kernel that each layer uses on its device, with the reason if it is not the fastest.

    model: from `load` or `optimize`. It is not run.
    """
    modules = list(model.modules()) if isinstance(model, nn.Module) else []
    ours = [module for module in modules if isinstance(module, Linear)]
    if not ours:
        name = type(model).__name__
        raise FreesamError(f"this {name} has none of freesam's layers: use load or optimize first")
    device = ours[0].weight.device
    kernels, fallback = dispatch.choice(device)
    rows = _block_rows(model, kernels)
    if family := next((family for family in families() if family.owns(model)), None):
        reason = family.slow_decoder_reason(model)
        rows.append(
            ("mask decoder", "fp32", f"torch: {reason}" if reason else _decoder_kernels(model, kernels))
        )
    notes = [f"It runs {fallback}."] if fallback else []
    inner = (part for child in model.children() if isinstance(child, Layer) for part in walk(child)[1:])
    if device.type == "cuda" and any(map(is_customised, inner)):
        notes.append("A forward hook turns the CUDA graph off.")
    left = getattr(getattr(model, "freesam_report", None), "left", {})
    notes += [f"{name} was left as it was, because {reason}." for name, reason in left.items()]
    rows.insert(0, ("layer", "step", "kernel"))
    widths = [max(len(row[column]) for row in rows) for column in (0, 1)]
    table = [f"{name:<{widths[0]}}  {step:<{widths[1]}}  {kernel}" for name, step, kernel in rows]
    return "\n".join([f"{type(model).__name__} in {precision_of(model)} on {device}", *table, *notes])


def _decoder_kernels(model: nn.Module, kernels: Backend) -> str:
    encoder = getattr(model, "prompt_encoder", None)
    if not isinstance(encoder, PromptEncoder):
        return kernels.explain("project")
    shape = Shape(torch.float32, encoder.embed_dim, math.prod(encoder.image_embedding_size))
    return kernels.explain("attend_to_tokens", shape)


def _block_rows(model: nn.Module, kernels: Backend) -> list[tuple[str, str, str]]:
    """Blocks with the same kernels share a row."""
    between = kernels.int8_activations if precision_of(model) == "int8" else None
    groups: dict[tuple[str, str, str], list[str]] = defaultdict(list)
    for place, block in model.named_modules():
        for layer, step, kernel in (
            BlockSteps(block, kernels, between) if isinstance(block, FusedBlock) else ()
        ):
            name = f"{place}.{layer}".lstrip(".")
            groups[re.sub(r"\b\d+\b", "{}", name, count=1), step, kernel] += re.findall(r"\b\d+\b", name)[:1]
    return [(name.format(_ranges(numbers)), step, kernel) for (name, step, kernel), numbers in groups.items()]


def _ranges(numbers: list[str]) -> str:
    """As in {0-1,3}."""
    values = [int(number) for number in numbers]
    starts, ends = ([n for n in values if n + step not in values] for step in (-1, 1))
    text = ",".join(str(a) if a == b else f"{a}-{b}" for a, b in zip(starts, ends, strict=True))
    return text if len(values) == 1 else f"{{{text}}}"
