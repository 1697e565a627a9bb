"""The two ends of SAM's image encoder: the patch embedding and the neck. Their weights stay fp32."""

from typing import Any

import torch
from torch import Tensor, nn

from freesam.kernels import dispatch
from freesam.kernels.operands import Weight
from freesam.layers.base import Layer, freeze, norm_of


class FusedPatchEmbed(Layer):
    """The strided convolution as a matmul, with the position embedding as its residual."""

    def __init__(self, proj: nn.Conv2d) -> None:
        super().__init__()
        self.proj = freeze(proj)

    def cut(self, images: Tensor) -> Tensor:
        """A view of images [B, 3, S, S] as the whole patches that they hold: [B, H, W, 3, p, p]."""
        (high, wide), (batch, channels, height, width) = self.proj.kernel_size, images.shape
        image, channel, row, column = images.stride()
        shape = batch, height // high, width // wide, channels, high, wide
        return images.as_strided(shape, (image, high * row, wide * column, channel, row, column))

    def embed(self, patches: Tensor, positions: Tensor | None) -> Tensor:
        """Patches, and positions [1, H, W, C], to tokens [B, H, W, C] in the patches' dtype."""
        dtype, weight, grid = patches.dtype, self.proj.weight, patches.shape[:3]
        matrix = self.derived(dtype, lambda: Weight(weight.flatten(1).to(dtype).contiguous()), weight)
        residual = None
        if positions is not None:
            cast = self.derived(("positions", dtype), lambda: positions.detach().to(dtype), positions)
            residual = cast.expand(*grid, -1).flatten(0, 2)
        rows = patches.reshape(grid.numel(), matrix.values.shape[1])
        y = dispatch.backend(rows.device).linear(rows, matrix, self.proj.bias, dtype=dtype, residual=residual)
        return y.unflatten(0, grid)

    def forward(self, images: Tensor, positions: Tensor | None = None) -> Tensor:
        if images.is_cpu and len(images) > 1:
            # oneDNN's accumulation order depends on the row count, and int8 magnifies the difference.
            return torch.cat([self.embed(self.cut(image), positions) for image in images.split(1)])
        return self.embed(self.cut(images), positions)


class FusedNeck(Layer, nn.Sequential):
    """Convolution, norm, convolution, norm, with fp32 accumulation and statistics: ViT-H overflows fp16."""

    def __init__(self, *parts: nn.Module) -> None:
        super().__init__()
        self.extend(freeze(part) for part in parts)

    def __getitem__(self, index: int | slice) -> Any:
        """A slice is a plain Sequential of the parts."""
        return nn.Sequential(*list(self)[index]) if isinstance(index, slice) else super().__getitem__(index)

    def _taps(self, index: int, dtype: torch.dtype) -> Tensor:
        weight = self.get_parameter(f"{index}.weight")
        return self.derived((index, dtype), lambda: weight.permute(0, 2, 3, 1).to(dtype).contiguous(), weight)

    def forward(self, x: Tensor) -> Tensor:
        """[B, C, H, W], in any memory layout, to fp32 [B, channels, H, W]."""
        kernels = dispatch.backend(x.device)
        x = kernels.conv_norm(x.permute(0, 2, 3, 1), self._taps(0, x.dtype), norm_of(self[1]))
        return kernels.conv_norm(x, self._taps(2, x.dtype), norm_of(self[3]), last=True)
