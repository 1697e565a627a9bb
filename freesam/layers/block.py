"""A pre-norm transformer block."""

from typing import Any

from torch import Tensor, nn

from freesam.kernels.operands import Norm
from freesam.layers.base import Layer, freeze, norm_of
from freesam.layers.unfused import InFp32


class FusedBlock(Layer):
    """The norms only hold their weights: they run inside the kernels of the layers that follow them. A
    norm that is no LayerNorm comes as `InFp32`, and runs before them.

    proj: for attention that pools its queries, the shortcut: a linear map of the normalised input, pooled.
    """

    def __init__(
        self, norm1: nn.Module, attn: Layer, norm2: nn.Module, mlp: Layer, proj: Layer | None = None
    ) -> None:
        super().__init__()
        self.norm1, self.attn = freeze(norm1), attn
        self.norm2, self.mlp = freeze(norm2), mlp
        self.proj = proj

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.proj = getattr(self, "proj", None)
        # In a pickle from version 0.1.0, only the block has the window's size.
        if "window_size" in state and getattr(self.attn, "window_size", 0) is None:
            self.attn.window_size = state["window_size"]

    def forward(self, x: Tensor, **masking: Any) -> Tensor:
        """masking: the attention's `mask`, `causal` and `rotary`."""
        rows, norm = _before(self.norm1, x)
        shortcut = x if self.proj is None else self.proj(rows, norm=norm, pooled=True)
        x = self.attn(rows, norm=norm, residual=shortcut, **masking)
        rows, norm = _before(self.norm2, x)
        return self.mlp(rows, norm=norm, residual=x)


def _before(norm: nn.Module, x: Tensor) -> tuple[Tensor, Norm | None]:
    """The next layer's input, and the norm that is left for its kernel."""
    return (norm(x), None) if isinstance(norm, InFp32) else (x, norm_of(norm))
