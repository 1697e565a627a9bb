"""The memory encoder: a frame's features and an object's mask become that object's memory of the frame."""

import torch
from torch import Tensor

from freesam.kernels import dispatch
from freesam.models.sam2.video.weights import MEMORY_WIDTH, WIDTH, Weights, feed_forward

_EPS = 1e-6


class _ConvNext:
    def __init__(self, weights: Weights) -> None:
        filters, self.bias = (weights / "dwconv").affine(WIDTH, 1, 7, 7)
        self.filters = filters[:, 0].permute(1, 2, 0).contiguous()
        self.norm, self.first = (
            (weights / "norm").norm(WIDTH, _EPS),
            (weights / "pwconv1").linear(4 * WIDTH, WIDTH),
        )
        gain, (matrix, bias) = weights.tensor("gamma", WIDTH), (weights / "pwconv2").affine(WIDTH, 4 * WIDTH)
        self.second = weights.operands(gain[:, None] * matrix, gain * bias)

    def __call__(self, x: Tensor) -> Tensor:
        mixed = dispatch.backend(x.device).depthwise(x, self.filters, self.bias)
        return feed_forward(mixed.flatten(0, 2), self.norm, self.first, self.second, x.flatten(0, 2)).view(
            x.shape
        )


class MemoryEncoder:
    def __init__(self, weights: Weights, image_size: int) -> None:
        own = weights / "memory_encoder"
        steps, self.image_size, self.halvings = own / "mask_downsampler" / "encoder", image_size, []
        for index in range(4):
            filters, bias = (steps / (3 * index)).affine(4 ** (index + 1), 4**index, 3, 3)
            norm = (steps / (3 * index + 1)).norm(len(bias), _EPS)
            self.halvings.append((filters.permute(0, 2, 3, 1).to(weights.dtype).contiguous(), bias, norm))
        self.of_mask = (steps / 12).linear(WIDTH, WIDTH, 1, 1)
        self.of_features = (own / "pix_feat_proj").linear(WIDTH, WIDTH, 1, 1)
        self.blocks = [_ConvNext(own / "fuser" / "layers" / index) for index in range(2)]
        self.out = (own / "out_proj").linear(MEMORY_WIDTH, WIDTH, 1, 1)
        self.when_absent = None  # SAM 2.0 has none
        if "no_obj_embed_spatial" in weights:
            self.when_absent = weights.tensor("no_obj_embed_spatial", 1, MEMORY_WIDTH).to(weights.dtype)

    def __call__(self, features: Tensor, logits: Tensor, presence: Tensor, binary: bool = False) -> Tensor:
        """[B, N, 64], from features [N, C], logits [B, 1, h, h] of any size, and presence logits [B, 1].

        binary: whether to threshold the enlarged logits.
        """
        kernels = dispatch.backend(features.device)
        x = kernels.mask_stem(logits[:, 0], self.image_size, *self.halvings[0], binary=binary)
        for filters, bias, norm in self.halvings[1:]:
            x = kernels.conv_norm(x, filters, norm, bias=bias, stride=2, gelu=True)
        image = kernels.linear(features.to(x.dtype), *self.of_features, dtype=x.dtype).repeat(len(x), 1)
        x = kernels.linear(x.flatten(0, 2), *self.of_mask, dtype=x.dtype, residual=image).view(x.shape)
        for block in self.blocks:
            x = block(x)
        memories = kernels.linear(x.flatten(0, 2), *self.out, dtype=x.dtype).unflatten(0, (len(x), -1))
        if self.when_absent is not None:
            memories.addcmul_((presence <= 0)[..., None], self.when_absent)
        # Meta's code keeps memories in bf16, and fp32 is here to give its results.
        return memories.bfloat16().float() if x.dtype == torch.float32 else memories
