"""SAM 2's encoder on each device's kernels, against itself in fp32 on the reference kernels."""

import copy
import warnings
from dataclasses import replace

import pytest
import torch
from kernel_cases import DEVICE, assert_near, on_gpu
from tiny_sam2 import TINY, tiny_sam2

from freesam.errors import FallbackWarning
from freesam.kernels import dispatch
from freesam.kernels.backend import REFERENCE
from freesam.models.sam2.family import Sam2Family
from freesam.models.sam2.read import untrained
from freesam.models.sam2.sizes import SIZES


def converted(model, precision, device=DEVICE):
    return Sam2Family().convert(copy.deepcopy(model), precision=precision, device=device).image_encoder


@pytest.mark.parametrize(("precision", "bound"), [("int8", 0.02), ("fp16", 0.003)])
@pytest.mark.parametrize(
    ("size", "side"),
    [
        ("tiny", 64 if DEVICE.type == "cpu" else 256),
        on_gpu("tiny", 512),
        on_gpu("base_plus", 1024),
        on_gpu("large", 1024),
    ],
)
def test_every_level_is_near_fp32s_with_no_fallback(size, side, precision, bound):
    torch.manual_seed(0)
    model, images = untrained(replace(SIZES[size], image_size=side)), torch.randn(2, 3, side, side).to(DEVICE)
    with dispatch.using(REFERENCE):
        exact = converted(model, "fp32")(images)
    with warnings.catch_warnings(action="error", category=FallbackWarning):
        encoder = converted(model, precision)
        levels, alone = encoder(images), encoder(images[1:])
    for level, one, want in zip(levels, alone, exact, strict=True):
        assert_near(level, want, bound, 4 * bound)
        assert torch.equal(level[1:], one)


def test_a_widened_layer_has_only_its_weights_rounding_and_follows_them():
    model = tiny_sam2()
    exact = model.image_encoder.trunk.blocks[-2].attn.proj
    layer = converted(model, "int8", torch.device("cpu")).trunk.blocks[-2].attn.proj
    x = (
        torch.randn(500, 4 * TINY.width, generator=torch.Generator().manual_seed(0))
        - layer.offset / layer.gain
    )
    widened = layer.widened(torch.float32)(x)
    assert (widened - exact(x)).norm() < (layer(x) - exact(x)).norm()
    assert_near(widened, exact(x), 0.01, 0.03)
    layer.bias += 1
    assert_near(layer.widened(torch.float32)(x), widened + 1, 1e-6)
