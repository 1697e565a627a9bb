"""Rebuilding an optimized model's blocks from its state dict, without calibrating."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from freesam.checkpoints.converted_io import blank_linear
from freesam.checkpoints.tensors import require_same_shapes
from freesam.errors import prefixed
from freesam.layers.block import FusedBlock
from freesam.layers.linear import WEIGHT_DTYPES, FloatLinear, precision_of
from freesam.models.blocks.parts import Unsupported
from freesam.models.blocks.read import read_block
from freesam.optimization.backbones import Backbone
from freesam.optimization.blocks import OptimizedBlock, stand_in
from freesam.optimization.known import require_known

State = Mapping[str, Tensor]
_PRECISIONS = {dtype: name for name, dtype in WEIGHT_DTYPES.items()}


def _restored(stock: nn.Module, saved: State, precision: str, is_hiera: bool) -> FusedBlock:
    require_known(stock)
    if not saved:
        raise Unsupported("the state dict has no key that begins with its name")
    fused, device = read_block(stock), next(stock.parameters()).device
    for name, layer in list(fused.named_modules()):
        if isinstance(layer, FloatLinear):
            if (weight := saved.get(f"{name}.weight")) is None or weight.dtype not in _PRECISIONS:
                raise Unsupported("the state dict has it as it was")
            fused.set_submodule(name, blank_linear(layer, _PRECISIONS[weight.dtype]).to_empty(device=device))
    # Hiera's first blocks are fp16 in an int8 model.
    if (found := precision_of(fused)) != precision and not (
        is_hiera and (found, precision) == ("fp16", "int8")
    ):
        raise Unsupported(f"the state dict has it in {found}, not in {precision}")
    return fused


def restore_blocks(
    backbone: Backbone,
    names: list[str],
    state: State,
    precision: str,
    gives_tuple: bool,
    positions: dict[str, Any],
) -> Iterator[OptimizedBlock | str]:
    """As `convert_blocks`, with the weights still to be loaded. names: the blocks' in the state dict."""
    for stock, name in zip(backbone.blocks, names, strict=True):
        saved = {key.removeprefix(f"{name}."): x for key, x in state.items() if key.startswith(f"{name}.")}
        try:
            fused = _restored(stock, saved, precision, backbone.is_hiera)
            yield stand_in(fused, stock, precision, gives_tuple, positions)
        except Unsupported as reason:
            yield str(reason)


def require_fit(model: nn.Module, blocks: Mapping[str, nn.Module], state: State) -> None:
    """Raises unless the state dict will load once these blocks are in the model."""
    replaced = tuple(f"{name}." for name in blocks)
    wanted = {key: x for key, x in model.state_dict().items() if not key.startswith(replaced)}
    for name, block in blocks.items():
        wanted |= block.state_dict(prefix=f"{name}.")
    with prefixed("the state dict is not this model's"):
        require_same_shapes(dict(state), wanted)
