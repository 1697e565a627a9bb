"""Converting a backbone's blocks, and checking each against its original. The backbone is unchanged."""

import inspect
from collections.abc import Iterator
from functools import partial
from operator import methodcaller
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from freesam.errors import FreesamError
from freesam.layers.base import Layer
from freesam.layers.linear import cast_linears
from freesam.models.blocks.parts import Unsupported
from freesam.models.blocks.read import read_block
from freesam.models.sam2.hiera import early_layers_of
from freesam.optimization.backbones import Backbone
from freesam.optimization.blocks import OptimizedBlock, stand_in
from freesam.optimization.known import require_known
from freesam.optimization.positions import as_rotary, pairs_halves
from freesam.quantize.calibrate import quantize_block, run_once

_FP16_LIMIT = torch.finfo(torch.float16).max / 2


def run_stock(block: nn.Module, tokens: Tensor, positions: dict[str, Any]) -> tuple[Tensor, bool]:
    """The block's output in fp32, whatever its weights' dtype, and whether it came in a tuple."""
    tensors = () if isinstance(block, Layer) else (*block.named_parameters(), *block.named_buffers())
    widened = {name: tensor.float() for name, tensor in tensors if tensor.is_floating_point()}
    unmasked = (
        {"attention_mask": None} if "attention_mask" in inspect.signature(block.forward).parameters else {}
    )
    options = positions | unmasked
    y: Any = torch.func.functional_call(block, widened, (tokens,), options)
    return (y[0], True) if isinstance(y, tuple) else (y, False)


def _convert(
    backbone: Backbone, index: int, tokens: Tensor, positions: dict[str, Any], precision: str
) -> tuple[OptimizedBlock, Tensor]:
    """A block's replacement, and the tokens for the next block."""
    stock = backbone.blocks[index]
    require_known(stock)
    fused = read_block(stock)
    wanted, gives_tuple = run_stock(stock, tokens[:1], positions)
    if not wanted.isfinite().all():
        raise FreesamError(
            "the model gives NaN or infinity on the calibration image: its weights are damaged"
        )
    floats = set(early_layers_of(fused, index, backbone.module.stage_ends) if backbone.is_hiera else ())
    rotary = as_rotary(positions, pairs_halves(stock))
    run = partial(quantize_block, floats=floats) if precision == "int8" else run_once
    y = run(fused, tokens, **rotary)
    branches = wanted - tokens[:1] if fused.proj is None else wanted
    # Allow for TF32, if the user turned it on, and for a branch that layer scale has nearly zeroed.
    if not (y[:1] - wanted).norm() <= 5e-3 * branches.norm() + 1e-5 * wanted.norm():
        raise Unsupported("its output differs from that of a standard block with the same weights")
    if precision in ("int8", "fp16") and max(tokens.abs().max(), y.abs().max()) > _FP16_LIMIT:
        raise Unsupported("its activations are too close to the limit of fp16's range (use bf16)")
    if precision in ("fp16", "bf16"):
        cast_linears(fused, precision)
    for layer in fused.modules():
        if isinstance(layer, Layer):
            layer.cache.clear()
    return stand_in(fused, stock, precision, gives_tuple, positions), y


def convert_blocks(
    backbone: Backbone, tokens: Tensor, positions: dict[str, Any], precision: str
) -> Iterator[OptimizedBlock | str]:
    """For each block, its replacement or the reason that it has none. The inputs are `first_tokens`."""
    for index, stock in enumerate(backbone.blocks):
        tokens = tokens.to(next(stock.parameters(), tokens).device)
        positions = tree_map_only(Tensor, methodcaller("to", tokens), positions)
        outcome: OptimizedBlock | str
        try:
            outcome, tokens = _convert(backbone, index, tokens, positions, precision)
        except Unsupported as reason:
            outcome, tokens = (
                str(reason),
                torch.cat([run_stock(stock, one, positions)[0] for one in tokens.split(1)]),
            )
        yield outcome
