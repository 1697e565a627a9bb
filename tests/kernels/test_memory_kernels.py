"""The kernels that video adds, against the reference, which tests/sam2 holds to Meta's code."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from kernel_cases import DEVICE, DTYPES, ROUNDING, assert_near, backend, on_gpu, randn, random_norm
from PIL import Image

from freesam.kernels.backend import REFERENCE
from freesam.kernels.memory_operands import Bank, Tokens
from freesam.kernels.operands import Weight
from freesam.kernels.reference.memory import dequantized

KINDS = [(torch.float32, False), (torch.float16, False), (torch.float16, True), on_gpu(torch.bfloat16, False)]


@pytest.fixture(scope="module")
def cuda():
    return backend("cuda")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def bank_of(side, counts):
    """counts: each object's frames and pointers."""
    ends = [[frames * side**2, frames * side**2 + 4 * pointers] for frames, pointers in counts]
    ages = randn(len(counts), max(map(sum, counts)), 64)
    return Bank(torch.tensor(ends, dtype=torch.int32, device=DEVICE), randn(side**2, 64), ages)


def memories_for(bank, dtype, room=0):
    """Nothing may read the unused room."""
    lengths = bank.ends[:, 1, None, None]
    tokens = randn(len(lengths), int(lengths.max()) + room, 64, dtype=dtype)
    return tokens.where(torch.arange(tokens.shape[1], device=DEVICE)[:, None] < lengths, torch.nan)


def layers(count, inputs, dtype):
    return (randn(count, 256, inputs) / inputs**0.5).to(dtype), randn(count, 256)


@pytest.mark.parametrize(("dtype", "rounded"), KINDS)
@pytest.mark.parametrize(("side", "counts"), [(6, [(1, 0), (4, 3)]), on_gpu(64, [(7, 16), (1, 1), (3, 0)])])
def test_memory_attention_from_its_inputs(cuda, side, counts, dtype, rounded):
    bank, x = bank_of(side, counts), randn(1, side**2, 256, dtype=dtype)
    memories, of_keys, of_queries = (
        memories_for(bank, dtype, 140),
        layers(2, 64, dtype),
        layers(1, 256, dtype),
    )
    tolerance = 0.015 if rounded else 2 * ROUNDING[dtype]
    (q,), keys = (
        cuda.rotary_linear(*part, rounded=rounded)
        for part in [(x, *of_queries, side), (memories, *of_keys, side, bank)]
    )
    assert q.values.dtype == keys[1].values.dtype == (torch.int8 if rounded else dtype)
    assert_near(dequantized(q), REFERENCE.rotary_linear(x, *of_queries, side)[0].values, tolerance)
    for got, (wanted, _) in zip(keys, REFERENCE.rotary_linear(memories, *of_keys, side, bank), strict=True):
        for index, length in enumerate(bank.ends[:, 1].tolist()):
            assert_near(dequantized(got)[index, :length], wanted[index, :length], tolerance)
    got = cuda.memory_attention(q, keys[1], memories, bank)
    assert_near(got, REFERENCE.memory_attention(q, keys[1], memories, bank), 2 * ROUNDING[dtype])

    own = Bank(bank.ends[1:2].clone(), bank.positions, bank.ages[1:2].clone())
    alone = memories[1:2, : int(own.ends[0, 1])]
    own_keys = cuda.rotary_linear(alone, *of_keys, side, own, rounded=rounded)[1]
    assert torch.equal(cuda.memory_attention(q, own_keys, alone, own), got[1:2])


@pytest.mark.parametrize(("dtype", "rounded"), KINDS)
@pytest.mark.parametrize("side", [12, on_gpu(64)])
def test_self_attention_with_its_residual(cuda, side, dtype, rounded):
    x, v = (randn(2, side**2, 256, dtype=dtype) for _ in range(2))
    q, k = cuda.rotary_linear(x, *layers(2, 256, dtype), side, rounded=rounded)
    got, wanted = (kernels.memory_attention(q, k, v, residual=0.1 * x) for kernels in (cuda, REFERENCE))
    assert_near(got, wanted, 2 * ROUNDING[dtype])


def test_torchs_fused_attention_takes_narrow_values():
    bank = bank_of(4, [(2, 3), (1, 0)])
    v = memories_for(bank, torch.float32)
    q, k = Tokens(randn(1, 16, 256)), Tokens(randn(2, v.shape[1], 256))
    assert_near(*(kernels.memory_attention(q, k, v, bank) for kernels in (backend("aten"), REFERENCE)), 1e-5)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("heads", "queries", "keys", "size"), [(2, 5, 2100, 24), on_gpu(1, 4096, 28_736, 256)]
)
def test_flash_attention_splits_many_keys_for_few_queries(
    cuda, heads, queries, keys, size, dtype, monkeypatch
):
    from freesam.kernels.cuda import splits

    merged, merge = [], splits.merge
    monkeypatch.setattr(splits, "merge", lambda *parts: merged.append(1) or merge(*parts))
    q, k, v = (randn(2, n, heads, size, dtype=dtype).transpose(1, 2) for n in (queries, keys, keys))
    (out, lse), (wanted, wanted_lse) = (
        kernels.attention(q, k, v, size**-0.5) for kernels in (cuda, REFERENCE)
    )
    assert merged or (dtype, queries) == (torch.float32, 4096)  # whose small tiles fill the GPU
    assert out.transpose(1, 2).is_contiguous()
    assert_near(out, wanted, 2 * ROUNDING[dtype])
    assert_near(lse, wanted_lse, 1e-5)
    assert torch.equal(cuda.attention(q[1:], k[1:], v[1:], size**-0.5)[0], out[1:])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.parametrize(("low", "side"), [(6, 24), (20, 20), on_gpu(256, 1024)])
def test_mask_stem(cuda, low, side, binary, dtype):
    logits = (4 * randn(2, low, low)).mul(8).round() / 8 + 1 / 1024  # no enlarged one is within rounding of 0
    logits[0, :2] = -1024
    operands = logits, side, randn(4, 3, 3, 1, dtype=dtype), randn(4), random_norm(4)
    assert_near(
        *(kernels.mask_stem(*operands, binary=binary) for kernels in (cuda, REFERENCE)), ROUNDING[dtype], 0.03
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("channels", [4, 16, 64])
def test_a_halving_convolution(cuda, channels, dtype):
    x, bias, norm = randn(2, 6, 10, channels, dtype=dtype), randn(4 * channels), random_norm(4 * channels)
    weight = (randn(4 * channels, 3, 3, channels) / channels**0.5).to(dtype)
    sums = F.conv2d(*(one.double().permute(0, 3, 1, 2) for one in (x, weight)), bias.double(), 2, 1).movedim(
        1, 3
    )
    wanted = F.gelu(F.layer_norm(sums, bias.shape, norm.weight.double(), norm.bias.double(), norm.eps))
    for kernels in (cuda, REFERENCE):
        assert_near(
            kernels.conv_norm(x, weight, norm, bias=bias, stride=2, gelu=True), wanted, ROUNDING[dtype]
        )


@pytest.mark.parametrize("dtype", DTYPES)
def test_depthwise(cuda, dtype):
    operands = randn(2, 5, 9, 128, dtype=dtype), randn(7, 7, 128), randn(128)
    wanted = REFERENCE.depthwise(*(x.cpu() for x in operands))
    assert_near(cuda.depthwise(*operands).cpu(), wanted, ROUNDING[dtype])


@pytest.mark.parametrize("name", ["cuda", on_gpu("cuda.hopper")])
@pytest.mark.parametrize("relu", [False, True])
def test_an_mlp_with_relu_or_another_residual(name, relu):
    if name == "cuda.hopper" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs an H100 or H200")
    x, residual, norm = randn(150, 256, dtype=torch.half), randn(150, 256, dtype=torch.half), random_norm(256)
    first, second = ((randn(n, k) / k**0.5).half() for n, k in ((192, 256), (256, 192)))
    biases = randn(192), randn(256)
    hidden = F.linear(F.layer_norm(x.float(), (256,), *norm), first.float(), biases[0])
    wanted = residual + F.linear(hidden.relu() if relu else F.gelu(hidden), second.float(), biases[1])
    for kernels in (backend(name), REFERENCE):
        got = kernels.mlp(
            x, norm, Weight(first), biases[0], Weight(second), biases[1], relu=relu, residual=residual
        )
        assert_near(got, wanted, 1e-3)


@settings(max_examples=8)
@given(st.integers(1, 14), st.integers(1, 14), st.floats(0.2, 0.6), st.sampled_from([1, 3.5, 8, 16]))
def test_small_regions(cuda, height, width, density, most):
    masks = torch.tensor(np.random.default_rng(height).random((2, 1, height, width)) < density, device=DEVICE)
    assert torch.equal(cuda.small_regions(masks, most), REFERENCE.small_regions(masks, most))


@pytest.mark.parametrize("most", [3, on_gpu(8), on_gpu(15)])
def test_a_line_of_one_pixel_more_is_not_small(cuda, most):
    masks = torch.zeros((2, most + 3, most + 3), dtype=torch.bool, device=DEVICE)
    for index, length in enumerate((most, most + 1)):
        masks[index, range(length), range(length)] = masks[index, -1, :length] = True
    assert cuda.small_regions(masks, most).sum((1, 2)).tolist() == [2 * most, 0]


@settings(max_examples=8)
@given(*[st.integers(1, 24)] * 4)
def test_bicubic_resizing_is_pillows(cuda, height, width, down, across):
    pixels = np.random.default_rng(width).choice(np.uint8([0, 7, 130, 255]), (height, width, 3))
    wanted = np.array(Image.fromarray(pixels).resize((across, down), Image.Resampling.BICUBIC))
    assert np.array_equal(
        cuda.resize(pixels, (down, across), DEVICE, cubic=True)[0].permute(1, 2, 0).cpu(), wanted
    )
