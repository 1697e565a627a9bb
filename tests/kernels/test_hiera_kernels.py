"""The kernels that SAM 2 adds to the encoder, against torch's own operators in float64."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from kernel_cases import DTYPES, ROUNDING, assert_near, backend, on_gpu, randn, random_norm

from freesam.kernels import reference
from freesam.kernels.cpu import Cpu
from freesam.kernels.operands import Weight

HALVES = DTYPES[1:]
WIDTHS = 96, 112, 144, 192, 224, 288  # of the first two stages


@pytest.fixture(scope="module", params=["cuda", on_gpu("cuda.hopper")])
def cuda(request):
    if request.param == "cuda.hopper" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs an H100 or H200")
    return backend(request.param)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def layer(outputs, inputs, dtype):
    return Weight((randn(outputs, inputs) / inputs**0.5).to(dtype)), randn(outputs)


def window_by_window(qkv, window, scale, value_bias, pooled):
    """In float64, padding each window by itself."""
    step, lines = 1 + pooled, []
    for line in qkv.double().split(window[0], 1):
        results = []
        for part in line.split(window[1], 2):
            q = F.max_pool2d(part[:, :, :, 0].flatten(3).permute(0, 3, 1, 2), step).permute(0, 2, 3, 1)
            padding = (0, 0) * 3 + (0, window[1] - part.shape[2], 0, window[0] - part.shape[1])
            _, k, v = F.pad(part, padding).flatten(1, 2).permute(2, 0, 3, 1, 4)
            by_head = q.flatten(1, 2).unflatten(2, qkv.shape[4:]).transpose(1, 2)
            results.append(((by_head @ k.mT * scale).softmax(3) @ v).transpose(1, 2).reshape(q.shape))
        lines.append(torch.cat(results, 2))
    return torch.cat(lines, 1) + value_bias


@pytest.mark.parametrize("name", ["reference", "aten", "cpu", "cuda"])
@settings(max_examples=6)
@given(sides=st.tuples(*[st.integers(1, 5)] * 4), size=st.sampled_from([8, 24]), pooled=st.booleans())
def test_windows_of_any_size(name, sides, size, pooled):
    height, width, *window = (side * (1 + pooled) for side in sides)
    kernels, device = (Cpu(), "cpu") if name == "cpu" else (backend(name), None)
    operands = randn(2, height, width, 3, 2, size).to(device), tuple(window), 0.3, randn(2 * size).to(device)
    assert_near(kernels.window_attention(*operands, pooled=pooled), window_by_window(*operands, pooled), 1e-5)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("size", [on_gpu(56), 72, on_gpu(96)])
@pytest.mark.parametrize(
    ("side", "window", "pooled"),
    [
        (16, 14, False),
        (16, 14, True),
        (8, 4, True),
        *(on_gpu(*case) for case in [(64, 64, False), (32, 32, False), (64, 16, False), (32, 7, False)]),
    ],
)
def test_hieras_attention(cuda, side, window, pooled, size, dtype):
    operands = (
        randn(2, side, side, 3, 2, size, dtype=dtype),
        (window, window),
        size**-0.5,
        randn(2 * size) / 8,
    )
    want = window_by_window(*operands, pooled)
    assert_near(cuda.window_attention(*operands, pooled=pooled), want, ROUNDING[dtype])


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("pooled", [False, True])
@pytest.mark.parametrize(("width", "outputs"), [(20, 50), (144, 96), on_gpu(112, 336), on_gpu(288, 1728)])
def test_norm_linear(width, outputs, pooled, dtype):
    x, norm = randn(2, 6, 14, width, dtype=dtype) + 3, random_norm(width)
    weight, bias = layer(outputs, width, dtype)
    want = F.linear(F.layer_norm(x.float(), [width], *norm).double(), weight.values.double(), bias.double())
    if pooled:
        want = F.max_pool2d(want.permute(0, 3, 1, 2), 2).permute(0, 2, 3, 1)
    for kernels in (reference, backend("cuda")):
        assert_near(kernels.norm_linear(x, norm, weight, bias, pooled=pooled), want, ROUNDING[dtype])


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(("width", "hidden"), [(20, 50), (96, 128), *(on_gpu(n, 4 * n) for n in WIDTHS[1:])])
@pytest.mark.parametrize("rows", [45, on_gpu(12000)])  # the latter give a block several tiles
def test_mlp(cuda, rows, width, hidden, dtype):
    x, norm = randn(3, rows, width, dtype=dtype), random_norm(width)
    first, second = layer(hidden, width, dtype), layer(width, hidden, dtype)
    inner = F.linear(F.layer_norm(x.float(), [width], *norm).double(), first[0].values.double()) + first[1]
    want = x + F.linear(F.gelu(inner), second[0].values.double()) + second[1]
    for kernels in (reference, cuda):
        assert_near(kernels.mlp(x, norm, *first, *second), want, ROUNDING[dtype])


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("pooled", [False, True])
@pytest.mark.parametrize(
    ("width", "size", "window", "side"),
    [
        (48, 24, 4, 8),
        *(on_gpu(n, size, 8, 136) for n, size in zip(WIDTHS[:3], (96, 56, 72), strict=True)),
        *(on_gpu(n, size, 4, 24) for n, size in zip(WIDTHS[3:], (96, 56, 72), strict=True)),
    ],
)
def test_norm_attention(cuda, width, size, window, side, pooled, dtype):
    x, norm, heads = randn(1, side, side, width, dtype=dtype) + 3, random_norm(width), width // size << pooled
    weight, bias = layer(3 * heads * size, width, dtype)
    qkv = F.linear(F.layer_norm(x.float(), [width], *norm).double(), weight.values.double(), bias.double())
    want = window_by_window(qkv.unflatten(3, (3, heads, size)), (window, window), size**-0.5, 0, pooled)
    got = cuda.norm_attention(x, norm, weight, bias, heads, window, size**-0.5, pooled)
    assert_near(got, want, 2 * ROUNDING[dtype])  # q, k and v are rounded too


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [24, 96, on_gpu(144)])
def test_the_stem_is_a_convolution(width, dtype):
    images, added = randn(2, 3, 36, 40, dtype=dtype), randn(9, 10, width, dtype=dtype)
    weight = (randn(width, 3, 7, 7) / 12).to(dtype)
    want = F.conv2d(images.double(), weight.double(), stride=4, padding=3).permute(0, 2, 3, 1) + added
    for kernels in (reference, backend("cuda")):
        assert_near(kernels.stem(images, F.pad(weight, (1, 0, 1, 0)), added), want, ROUNDING[dtype])
