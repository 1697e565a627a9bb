"""A model's blocks as a whole: one cast at each end, and on a GPU one CUDA graph.

Launching a block's kernels from Python takes about as long as running them on a large batch.
"""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from freesam.kernels import dispatch
from freesam.kernels.checks import refuse_gradient
from freesam.kernels.precompile import compile_kernels
from freesam.layers.base import Layer, walk
from freesam.layers.graph import is_as_captured, replay_each
from freesam.layers.rotary import Rotary
from freesam.optimization.blocks import OptimizedBlock
from freesam.optimization.known import is_customised

_only_last_output = ContextVar("freesam_only_last_output", default=False)


def _is_whole(stack: Layer) -> bool:
    """Whether it has only our blocks, and no hook or patch that must see them run one by one."""
    parts = walk(stack)[1:]
    touched = (x for x in parts if x._forward_hooks or x._forward_pre_hooks or "forward" in x.__dict__)
    ours = all(isinstance(block, OptimizedBlock) for block in stack._modules.values())
    return bool(parts) and ours and not any(map(is_customised, touched))


def _run_whole(
    stack: Layer,
    is_checked: bool,
    x: Tensor,
    mask: Tensor | None = None,
    causal: bool = False,
    rotary: Rotary | None = None,
) -> Tensor:
    """is_checked: whether it `is_as_captured`, and so whole. Each scan of its modules takes a fifth of the
    time for one small image."""
    blocks: list[Any] = list(stack._modules.values())
    refuse_gradient("the input of an optimized block", x)
    dtype, tables = blocks[0].activation_dtype(x.device), () if rotary is None else (rotary.cos, rotary.sin)

    def in_turn(batch: Tensor, *given: Tensor) -> tuple[Tensor]:
        """The whole batch is a graph's one item. The blocks share one Rotary, and so its angles."""
        y, shared = batch[0], None if rotary is None else Rotary(given[0], given[1], rotary.halves)
        for block in blocks:
            y = block._run(y, mask=mask, causal=causal, rotary=shared)
        return (y[None],)

    result = None
    if x.numel() and mask is None and not causal and not stack.training:
        result = replay_each(
            stack, in_turn, x[None], dtype, *tables, on_repeat=True, unhooked=True, is_checked=is_checked
        )
    if result is None:
        run = partial(in_turn, x[None].to(dtype), *tables)
        if x.is_cuda and dispatch.backend(x.device).uses_triton and "compiled" not in stack.cache:
            compile_kernels(run, x.device)
            stack.cache["compiled"] = True
        result = run()
    return result[0][0].to(x.dtype)


class OptimizedStack(Layer, nn.Sequential):
    """Stands in for timm's sequence of blocks."""

    def __init__(self, blocks: OrderedDict[str, Any]) -> None:  # as a Sequential builds its slices
        super().__init__()
        self._modules.update(blocks)

    @torch.compiler.disable
    def forward(self, x: Tensor) -> Tensor:
        # Hooks and other modules see the model's own dtype.
        if (is_checked := is_as_captured(self)) or _is_whole(self):
            return _run_whole(self, is_checked, x)
        return nn.Sequential.forward(self, x)


class OptimizedLayers(Layer, nn.ModuleList):
    """Stands in for a list of blocks that the model loops over itself, as transformers' do. If that loop
    needs only the last output, it gets one step that runs all the blocks. Anything else sees a list."""

    def __init__(self, layers: Iterable[nn.Module] = ()) -> None:
        super().__init__()
        self.extend(layers)

    def __iter__(self) -> Iterator[Any]:
        if not torch.compiler.is_compiling() and _only_last_output.get():
            _only_last_output.set(False)
            if not self.training and ((is_checked := is_as_captured(self)) or _is_whole(self)):
                return iter([partial(self._all_layers, is_checked)])
        return iter(self._modules.values())

    @torch.compiler.disable
    def _all_layers(self, is_checked: bool, hidden_states: Tensor, *args: Any, **options: Any) -> Any:
        first: Any = self[0]
        y = _run_whole(self, is_checked, hidden_states, **first.masking(*args, **options))
        return (y,) if first.gives_tuple else y


def before_forward(model: nn.Module, args: tuple[Any, ...], options: dict[str, Any]) -> None:
    """A pre-hook. Older versions of transformers also take `output_hidden_states` by position."""
    if not torch.compiler.is_compiling():
        configured = getattr(getattr(model, "config", None), "output_hidden_states", False)
        asked = (
            configured,
            options.get("output_hidden_states"),
            *(x for x in args if not isinstance(x, Tensor)),
        )
        _only_last_output.set(all(one is None or one is False for one in asked))


def after_forward(model: nn.Module, args: tuple[Any, ...], output: object) -> None:
    if not torch.compiler.is_compiling():
        _only_last_output.set(False)


def stack_layers(model: nn.Module, name: str) -> None:
    """Replace the model's ModuleList of this name. Only for a model that `loops_plainly`."""
    model.set_submodule(name, OptimizedLayers(model.get_submodule(name).children()).eval())
    model.register_forward_pre_hook(before_forward, with_kwargs=True)
    model.register_forward_hook(after_forward, always_call=True)
