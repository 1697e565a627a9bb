"""A model's blocks as a whole: one cast at each end, and on a GPU one CUDA graph.

Launching a block's kernels from Python takes about as long as running them on a large batch.
"""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from freesam.kernels.checks import refuse_gradient
from freesam.kernels.operands import Rotary
from freesam.layers.base import Layer, walk
from freesam.layers.graph import replay_each
from freesam.optimization.blocks import OptimizedBlock, TransformersBlock
from freesam.optimization.known import is_customised

_only_last_output = ContextVar("freesam_only_last_output", default=False)


def _is_whole(stack: Layer, kind: type) -> bool:
    """Whether it has only our blocks, and no hook or patch that must see them run one by one."""
    parts = walk(stack)[1:]
    touched = (x for x in parts if x._forward_hooks or x._forward_pre_hooks or "forward" in x.__dict__)
    ours = all(isinstance(block, kind) for block in stack._modules.values())
    return bool(parts) and ours and not any(map(is_customised, touched))


def _run_whole(stack: Layer, x: Tensor, mask: Tensor | None = None, rotary: Rotary | None = None) -> Tensor:
    blocks: list[Any] = list(stack._modules.values())
    refuse_gradient("the input of an optimized block", x)
    dtype, tables = blocks[0].activation_dtype(x.device), () if rotary is None else (rotary.cos, rotary.sin)

    def in_turn(batch: Tensor, *given: Tensor) -> tuple[Tensor]:
        """The whole batch is a graph's one item. The first block packs the rotary tables for the others."""
        y, shared = batch[0], rotary and rotary._replace(cos=given[0], sin=given[1], packed={})
        for block in blocks:
            y = block._run(y, mask=mask, rotary=shared)
        return (y[None],)

    result = None
    if x.numel() and mask is None and not stack.training:
        result = replay_each(stack, in_turn, x[None], dtype, *tables, on_repeat=True, unhooked=True)
    return (result or in_turn(x[None].to(dtype), *tables))[0][0].to(x.dtype)


class OptimizedStack(Layer, nn.Sequential):
    """Stands in for timm's sequence of blocks."""

    def __init__(self, blocks: OrderedDict[str, Any]) -> None:  # as a Sequential builds its slices
        super().__init__()
        self._modules.update(blocks)

    @torch.compiler.disable
    def forward(self, x: Tensor) -> Tensor:
        # Hooks and other modules see the model's own dtype.
        return _run_whole(self, x) if _is_whole(self, OptimizedBlock) else nn.Sequential.forward(self, x)


class OptimizedLayers(Layer, nn.ModuleList):
    """Stands in for transformers' list of layers, which the model loops over itself. If that loop needs only
    the last output, it gets one step that runs all the layers. Anything else sees an ordinary list."""

    def __init__(self, layers: Iterable[nn.Module] = ()) -> None:
        super().__init__()
        self.extend(layers)

    def __iter__(self) -> Iterator[Any]:
        if not torch.compiler.is_compiling() and _only_last_output.get():
            _only_last_output.set(False)
            if not self.training and _is_whole(self, TransformersBlock):
                return iter([self._all_layers])
        return iter(self._modules.values())

    @torch.compiler.disable
    def _all_layers(self, hidden_states: Tensor, *args: Any, **options: Any) -> Any:
        first: Any = self[0]
        y = _run_whole(self, hidden_states, **first.masking(args, options))
        return (y,) if first.gives_tuple else y


def before_forward(module: Any, args: tuple[Any, ...], options: dict[str, Any]) -> None:
    if not torch.compiler.is_compiling():
        asked = options.get("output_hidden_states") or getattr(module.config, "output_hidden_states", False)
        _only_last_output.set(not asked and all(one is None or isinstance(one, Tensor) for one in args))


def after_forward(module: nn.Module, args: tuple[Any, ...], output: object) -> None:
    if not torch.compiler.is_compiling():
        _only_last_output.set(False)


def stack_layers(model: nn.Module, name: str) -> None:
    """Replace the list of this name in a model of transformers."""
    model.set_submodule(name, OptimizedLayers(model.get_submodule(name).children()).eval())
    model.register_forward_pre_hook(before_forward, with_kwargs=True)
    model.register_forward_hook(after_forward, always_call=True)
