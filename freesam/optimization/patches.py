"""A ViT's patch embedding as a matmul. cuDNN's convolution is slow with only three channels."""

import torch.nn.functional as F
from torch import Tensor, nn

from freesam.optimization.backbones import Backbone
from freesam.optimization.known import is_customised


class PatchConv(nn.Conv2d):
    """On a GPU its result is channels-last, so that the tokens which the model makes of it are contiguous."""

    def forward(self, input: Tensor) -> Tensor:
        if not input.is_cuda or input.ndim != 4 or input.dtype.itemsize != 2:  # fp32 has only cuDNN's TF32
            return super().forward(input)
        return self.as_matmul(input)

    def as_matmul(self, images: Tensor) -> Tensor:
        high, wide = self.kernel_size
        patches = images.unfold(2, high, high).unfold(3, wide, wide).permute(0, 2, 3, 1, 4, 5).flatten(3)
        weight = self.weight.flatten(1)
        if spare := -weight.shape[1] % 8:  # cuBLAS's fast kernels need rows of 16 bytes
            patches, weight = F.pad(patches, (0, spare)), F.pad(weight, (0, spare))
        return F.linear(patches, weight, self.bias).permute(0, 3, 1, 2)


def _cuts_patches(module: nn.Module) -> bool:
    return (
        type(module) is nn.Conv2d
        and module.kernel_size == module.stride != (1, 1)
        and (module.padding in ((0, 0), "valid") and module.dilation == (1, 1) and module.groups == 1)
        and not is_customised(module)
    )


def swap_patch_embedding(backbone: Backbone) -> None:
    """In place: the convolution keeps whatever the user has given it, and references to it stay valid."""
    first = next((module for module in backbone.module.modules() if isinstance(module, nn.Conv2d)), None)
    if first is not None and _cuts_patches(first):
        first.__class__ = PatchConv
