"""A pre-norm transformer block."""

from typing import Any

from torch import Tensor, nn

from freesam.layers.base import Layer, freeze, norm_of


class FusedBlock(Layer):
    """The norms only hold their weights: they run inside the kernels of the layers that follow them.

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
        norm = norm_of(self.norm1)
        shortcut = x if self.proj is None else self.proj(x, norm=norm, pooled=True)
        x = self.attn(x, norm=norm, residual=shortcut, **masking)
        return self.mlp(x, norm=norm_of(self.norm2), residual=x)
