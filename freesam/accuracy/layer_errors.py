"""The error of each linear layer. Each gets the reference's input, so errors do not accumulate."""

import warnings
from collections import defaultdict
from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from statistics import fmean
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from freesam.accuracy.probe import Probe
from freesam.accuracy.report import LayerError
from freesam.errors import FallbackWarning
from freesam.kernels import dispatch
from freesam.layers.linear import Linear

_TOKENS = 1024  # of an image's 4096, which cuts the matmul time to a quarter


@torch.no_grad()
def layer_errors(ours: Probe, theirs: Probe, images: Iterable[np.ndarray]) -> list[LayerError]:
    """The mean error of each linear layer that both encoders have."""
    errors: dict[str, list[float]] = defaultdict(list)

    def measure(name: str, layer: Any, original: Any, args: tuple[Tensor], options: dict[str, Any]) -> None:
        rows = _sample(args[0])
        # Apply the norm to the input. A fused GELU, residual or bias does not count towards the error.
        if (norm := options.get("norm")) is not None:
            rows = F.layer_norm(rows, rows.shape[1:], norm.weight, norm.bias, norm.eps)
        wanted = _output(original, rows)
        errors[name].append(float((_output(layer, rows) - wanted).norm() / wanted.norm().clamp_min(1e-30)))

    layers = _linears(ours.segmenter.encoder)
    with ExitStack() as hooks, warnings.catch_warnings():
        # Hooks, and layers that run alone, take slower paths than the model does.
        warnings.simplefilter("ignore", FallbackWarning)
        for key, original in _linears(theirs.segmenter.encoder).items():
            if key in layers:
                hook = partial(measure, key[0], layers[key])
                hooks.enter_context(original.register_forward_pre_hook(hook, with_kwargs=True))
        for image in images:
            theirs.segmenter.embed([image])
    return [LayerError(name=name, error=fmean(values)) for name, values in errors.items()]


def _linears(encoder: nn.Module) -> dict[tuple[str, int, int], Linear | nn.Linear]:
    return {
        (name, module.in_features, module.out_features): module
        for name, module in encoder.named_modules()
        if isinstance(module, Linear | nn.Linear)
    }


def _sample(x: Tensor) -> Tensor:
    """Evenly spaced tokens in fp32, without the zeros that segment-anything pads its windows with."""
    rows = x.flatten(0, -2)
    rows = rows[rows.any(1)] if rows.any() else rows
    count = min(len(rows), _TOKENS)
    places = torch.linspace(0, len(rows) - 1, count, dtype=torch.float32, device=rows.device)
    return rows[places.round().long()].float()


def _output(layer: Linear | nn.Linear, rows: Tensor) -> Tensor:
    dtype, device = layer.weight.dtype, layer.weight.device
    if isinstance(layer, Linear):
        dtype = dispatch.activation_dtype(dtype, device)
    return layer.forward(rows.to(device, dtype)).to(rows)  # calling the module would fire the hook again
