"""FusedBlocks with the call signature of another library's blocks. They return their input's dtype."""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor, nn

from freesam.errors import FreesamError
from freesam.kernels import dispatch
from freesam.kernels.checks import refuse_gradient
from freesam.layers.base import Layer
from freesam.layers.block import FusedBlock
from freesam.layers.linear import WEIGHT_DTYPES
from freesam.optimization.known import has_dropout
from freesam.optimization.positions import as_rotary, pairs_halves
from freesam.optimization.saving import NotForPretrained
from freesam.torch_state import without_autocast

_NO_ATTENTIONS = "output_attentions is not available after freesam.optimize: the kernels never store them"


class OptimizedBlock(NotForPretrained, FusedBlock):
    """Stands in for a block of timm or of segment-anything."""

    halves = False

    def __init__(self, fused: FusedBlock, stock: nn.Module, precision: str) -> None:
        # Not FusedBlock's: `fused` has finished parts, and a subclass has a second base.
        Layer.__init__(self)
        self._modules.update(fused._modules)
        self.proj = fused.proj  # None is not among the modules
        self.precision, self.had_dropout = precision, has_dropout(stock)
        self.halves = pairs_halves(stock)
        if hasattr(stock, "window_size"):
            self.window_size = stock.window_size

    def activation_dtype(self, device: torch.device) -> torch.dtype:
        return dispatch.activation_dtype(WEIGHT_DTYPES[self.precision], device)

    @torch.compiler.disable
    def _run(self, x: Tensor, **masking: Any) -> Tensor:
        refuse_gradient("the input of an optimized block", x)
        if self.training and self.had_dropout:
            raise FreesamError("an optimized block has no dropout and is for inference: call model.eval()")
        if x.numel() == 0:
            return x.clone()
        with without_autocast(x.device):
            rows = x.to(self.activation_dtype(x.device)).contiguous()  # a patch embedding may be transposed
            return FusedBlock.forward(self, rows, **masking).to(x.dtype)

    def forward(self, x: Tensor, attn_mask: Tensor | None = None, is_causal: bool = False) -> Tensor:  # type: ignore[override]
        if attn_mask is None and not is_causal:
            return self._run(x)
        return self._run(x, mask=attn_mask, causal=is_causal)

    def extra_repr(self) -> str:
        return f"precision={self.precision}"


class OptimizedRotaryBlock(OptimizedBlock):
    """Stands in for a block of timm that is given rotary positions."""

    gives_tuple = False

    def forward(  # type: ignore[override]
        self, x: Tensor, rope: Tensor | None = None, attn_mask: Tensor | None = None, is_causal: bool = False
    ) -> Tensor:
        return self._run(x, **self.masking(rope, attn_mask, is_causal))

    def masking(
        self, rope: Tensor | None = None, attn_mask: Tensor | None = None, is_causal: bool = False
    ) -> dict[str, Any]:
        """A FusedBlock's arguments, from those that follow the tokens."""
        return {"mask": attn_mask, "causal": is_causal, **as_rotary({"rope": rope}, self.halves)}


class Mixin(Layer):
    """The first base of a class from `subclass`. pickle cannot find such a class by its name."""

    made_from: tuple[type, type]

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _blank, self.made_from, self.__getstate__()


class TransformersBlock(OptimizedBlock, Mixin):
    """Versions of transformers differ in what a layer takes by position, and in whether it gives a tuple."""

    def __init__(self, fused: FusedBlock, stock: nn.Module, precision: str, gives_tuple: bool) -> None:
        super().__init__(fused, stock, precision)
        self.positional = list(inspect.signature(stock.forward).parameters)[1:]
        self.gives_tuple = gives_tuple

    def forward(self, hidden_states: Tensor, *args: Any, **options: Any) -> Any:  # type: ignore[override]
        y = self._run(hidden_states, **self.masking(*args, **options))
        return (y,) if self.gives_tuple else y

    def masking(self, *args: Any, **options: Any) -> dict[str, Any]:
        """A FusedBlock's arguments, from those that follow the hidden states."""
        options.update(zip(self.positional, args, strict=False))
        if options.get("output_attentions"):
            raise FreesamError(_NO_ATTENTIONS)
        if options.get("head_mask") is not None or options.get("is_causal"):
            raise FreesamError("head_mask and is_causal are not available after freesam.optimize")
        mask = options.get("attention_mask")
        if mask is not None and not (isinstance(mask, Tensor) and mask.ndim == 4):
            raise FreesamError("after freesam.optimize, an attention mask needs attn_implementation='sdpa'")
        return {"mask": mask, **as_rotary(options, self.halves)}


@functools.cache
def subclass(stock_class: type, mixin: type) -> Any:
    """transformers finds modules by `isinstance`, such as the layers whose hidden states it records."""
    name = f"Optimized{stock_class.__name__}"
    return type(name, (mixin, stock_class), {"made_from": (stock_class, mixin)})


def _blank(stock_class: type, mixin: type = TransformersBlock) -> nn.Module:
    return object.__new__(subclass(stock_class, mixin))


def stand_in(
    fused: FusedBlock, stock: nn.Module, precision: str, gives_tuple: bool, positions: dict[str, Any]
) -> OptimizedBlock:
    """Wrap `fused` with the interface of `stock`, and take over its forward hooks.

    positions: those among the arguments that the model calls it with.
    """
    if rotary := as_rotary(positions, pairs_halves(stock)):
        vars(fused.attn)["rotary_tables"] = rotary["rotary"].tables
    kind: Any = type(stock)
    if kind.__module__.startswith("transformers."):
        block = subclass(kind, TransformersBlock)(fused, stock, precision, gives_tuple)
    elif "rope" in inspect.signature(stock.forward).parameters:
        block = OptimizedRotaryBlock(fused, stock, precision)
    else:
        block = OptimizedBlock(fused, stock, precision)
    # The same dictionaries, so that the user's handles still remove their hooks.
    vars(block).update({name: hooks for name, hooks in vars(stock).items() if name.startswith("_forward_")})
    return block.eval()


def refuse_attentions(module: Any, args: tuple[Any, ...], options: dict[str, Any]) -> None:
    """A pre-hook for transformers models, which may ignore the option and return an empty tuple."""
    asked = options.get("output_attentions")
    if getattr(module.config, "output_attentions", False) if asked is None else asked:
        raise FreesamError(_NO_ATTENTIONS)
