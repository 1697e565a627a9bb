"""The patch embedding of an optimized ViT."""

import copy

import pytest
import timm.models
import torch
from kernel_cases import DEVICE, assert_near

import freesam
from freesam.optimization.patches import PatchConv


def vit(patch):
    return timm.models.VisionTransformer(2 * patch, patch, embed_dim=64, depth=1, num_heads=1).to(DEVICE)


@pytest.mark.parametrize(("patch", "size"), [(8, (16, 24)), (14, (30, 43))])
def test_the_matmul_gives_the_convolutions_tokens_side_by_side(patch, size):
    model, images = vit(patch), torch.randn(2, 3, *size, device=DEVICE)
    held = model.patch_embed.proj
    held.register_buffer("own", torch.ones(1))
    stock, names = copy.deepcopy(held), list(model.patch_embed.state_dict())
    ours = freesam.optimize(model).patch_embed.proj
    assert type(ours) is PatchConv and ours is held and list(model.patch_embed.state_dict()) == names
    assert_near(ours.as_matmul(images), stock(images), 1e-3)
    assert ours.as_matmul(images).flatten(2).mT.is_contiguous()
    assert_near(ours.half()(images.half()), stock.half()(images.half()), 2e-3)
    assert ours(images.half()).flatten(2).mT.is_contiguous() == images.is_cuda


def test_a_hooked_convolution_stays():
    model = vit(8)
    model.patch_embed.proj.register_forward_hook(lambda *_: None)
    assert type(freesam.optimize(model).patch_embed.proj) is torch.nn.Conv2d
