"""The backend for accelerators without our kernels, against the reference."""

from unittest import mock

import pytest
import timm
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from kernel_cases import DEVICE, assert_near, int8_weight, randn, random_norm, random_smoothing
from tiny import tiny_sam

import freesam
from freesam.kernels import dispatch, reference
from freesam.kernels.aten import Aten
from freesam.kernels.operands import GELU, Positions, Smoothing
from freesam.kernels.reference.quantize import rotate
from freesam.models.sam.convert import convert_sam

aten = Aten()


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("size", [1e-4, 1, 30])
@pytest.mark.parametrize("width", [40, 256])
def test_int8_weights_meet_activations_that_are_not_rounded(width, size):
    x, norm, weight = randn(9, width, dtype=torch.float16), random_norm(width), int8_weight(24, width)
    gain, offset = (size * part for part in random_smoothing(width))
    weight.scales /= size
    bias, residual = randn(24), randn(9, 24, dtype=torch.float16)
    operand = aten.quantize(x, Smoothing(gain, offset), norm)
    got = aten.linear(operand, weight, bias, dtype=torch.float16, activation=GELU, residual=residual)
    rows = rotate(reference.layer_norm(x.float(), norm) * gain + offset)
    assert_near(got, F.gelu(rows @ weight.values.float().T * weight.scales + bias) + residual, 1.5e-3)


sides = st.tuples(st.integers(1, 9), st.integers(1, 9))


@given(grid=sides, window=sides, size=st.sampled_from([8, 20]))
def test_folded_attention_is_sams(grid, window, size):
    qkv, bias = randn(2, *grid, 3, 2, size, dtype=torch.float16), randn(2 * size)
    positions = Positions(*(0.3 * randn(2 * side - 1, size, dtype=torch.float16) for side in window))
    arguments = qkv, positions, size**-0.5, bias
    assert_near(aten.grid_attention(*arguments), reference.grid_attention(*arguments), 2e-3)


def test_the_neck_sums_in_fp32():
    x, weight, norm = 3000 * randn(1, 4, 4, 64).half(), 5 * randn(16, 1, 1, 64).half(), random_norm(16)
    sums = x.float() @ weight.float().flatten(1).T
    assert sums.half().isinf().any()
    assert_near(aten.conv_norm(x, weight, norm), reference.layer_norm(sums, norm), 1e-3)


def test_a_write_to_the_smoothing_shows():
    sam, fresh = (convert_sam(tiny_sam(), precision="int8", device=DEVICE) for _ in range(2))
    x = randn(1, 3, 128, 128)
    with dispatch.using(aten):
        before = sam.image_encoder(x)
        for model in (sam, fresh):
            model.image_encoder.blocks[0].mlp.lin1.gain.mul_(2)
        assert torch.equal(sam.image_encoder(x), fresh.image_encoder(x))
        assert not torch.equal(sam.image_encoder(x), before)


def test_other_vits_get_fused_attention_in_fp16():
    model = timm.create_model("vit_tiny_patch16_224", depth=2, img_size=64, num_classes=0).eval().to(DEVICE)
    x = randn(2, 3, 64, 64)
    with torch.no_grad():
        wanted = model(x)
        freesam.optimize(model)
        fused = mock.Mock(wraps=F.scaled_dot_product_attention)
        with dispatch.using(aten), mock.patch.object(F, "scaled_dot_product_attention", fused):
            assert_near(model(x), wanted, 0.02)
    assert [call.args[0].dtype for call in fused.call_args_list] == [torch.float16] * 2


@pytest.mark.gpu
def test_graphs_of_two_models_run_side_by_side():
    encoders = [convert_sam(tiny_sam(), precision="int8", device=DEVICE).image_encoder for _ in range(2)]
    x, streams, results = randn(8, 3, 128, 128), [torch.cuda.Stream() for _ in encoders], []
    with dispatch.using(aten):
        with mock.patch.dict("os.environ", FREESAM_CUDA_GRAPHS="off"):
            wanted = encoders[0](x)
        for encoder, stream in 2 * list(zip(encoders, streams, strict=True)):
            stream.wait_stream(torch.cuda.default_stream())
            with torch.cuda.stream(stream):
                results.append(encoder(x))
    torch.cuda.synchronize()
    assert all(encoder.cache["graphs"].graphs for encoder in encoders)
    assert all(torch.equal(result, wanted) for result in results)
