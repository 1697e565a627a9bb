"""Each Triton kernel against its reference."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from kernel_cases import (
    DEVICE,
    DTYPES,
    ROUNDING,
    assert_near,
    backend,
    dequantized,
    int8_weight,
    on_gpu,
    randn,
    random_norm,
    random_smoothing,
)

from freesam.kernels import reference
from freesam.kernels.operands import GELU, Positions, Quantized, Weight

pytest.importorskip("triton")


@pytest.fixture(scope="module", params=["cuda", on_gpu("cuda.hopper")])
def cuda(request):
    if request.param == "cuda.hopper" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs an H100 or H200")
    return backend(request.param)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [24, 200, 1280])
def test_layer_norm(cuda, width, dtype):
    x, norm = randn(7, width, dtype=dtype) + 3, random_norm(width)
    assert_near(cuda.layer_norm(x, norm), reference.layer_norm(x, norm), ROUNDING[dtype])


@pytest.mark.parametrize("normed", [False, True])
@pytest.mark.parametrize("width", [40, 200, on_gpu(192), 576, 768, on_gpu(1152), 1280, 5120])
def test_quantize(cuda, width, normed):
    x, smoothing = randn(9, width, dtype=torch.float16), random_smoothing(width)
    x[:, 3] *= 60
    norm = random_norm(width) if normed else None
    got, want = cuda.quantize(x, smoothing, norm), reference.quantize(x, smoothing, norm)
    assert_near(got.scales, want.scales, 1e-3)
    steps = (got.values.int() - want.values.int()).abs()
    assert steps.max() <= 1
    assert steps.float().mean() < 0.05
    assert (got.values.abs().amax(1) == 127).all()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("m", "n", "k"), [(1, 5, 3), (130, 200, 100), on_gpu(300, 328, 200), on_gpu(4096, 1280, 768)]
)
def test_float_linear(cuda, m, n, k, dtype):
    x, weight = randn(m, k, dtype=dtype), Weight((randn(n, k) / k**0.5).to(dtype))
    options = {"dtype": dtype, "activation": GELU, "residual": randn(m, n, dtype=dtype)}
    bias = randn(n)
    assert_near(
        cuda.linear(x, weight, bias, **options), reference.linear(x, weight, bias, **options), ROUNDING[dtype]
    )


@settings(max_examples=8)
@given(m=st.integers(1, 140), n=st.integers(1, 140), blocks=st.integers(1, 5))
def test_int8_products_are_exact(cuda, m, n, blocks):
    a, b = (torch.randint(-128, 128, (rows, 64 * blocks), device=DEVICE, dtype=torch.int8) for rows in (m, n))
    x = Quantized(a, torch.ones(1, m, device=DEVICE), 64 * blocks)
    got = cuda.linear(x, Weight(b, torch.ones(n, device=DEVICE)), None, dtype=torch.float32)
    assert torch.equal(got.double(), a.double() @ b.double().T)


@pytest.mark.parametrize(
    ("m", "width", "hidden"),
    [
        (3, 40, 100),
        (70, 128, 320),
        *(on_gpu(*case) for case in [(197, 384, 1536), (9, 192, 576), (4096, 576, 2304), (4096, 1280, 5120)]),
    ],
)
def test_int8_mlp(cuda, m, width, hidden):
    x = reference.quantize(randn(m, width), random_smoothing(width))
    first = int8_weight(hidden, width), randn(hidden), random_smoothing(hidden)
    got = cuda.linear_quantize(x, *first)
    want = reference.linear_quantize(x, *first, group=got.group)
    assert_near(got.scales, want.scales, 2e-3)
    assert_near(dequantized(got), dequantized(want), 4e-3, 1e-2)
    second = int8_weight(width, hidden), randn(width)
    options = {"dtype": torch.float16, "residual": randn(m, width, dtype=torch.float16)}
    want = reference.linear(got, *second, **options)
    assert_near(cuda.linear(got, *second, **options), want, 1e-3)
    assert_near(cuda.linear(got, *second, dtype=torch.float16) + options["residual"], want, 1e-3)


def test_gelu_holds_far_from_zero(cuda):
    x = (
        torch.cat([torch.linspace(-12, 12, 999), torch.tensor([-6e4, -300, 300, 6e4])])
        .to(DEVICE)
        .half()[:, None]
    )
    got = cuda.linear(x, Weight(torch.ones_like(x[:1])), None, dtype=torch.float32, activation=GELU)
    torch.testing.assert_close(got, torch.nn.functional.gelu(x.float()), atol=5e-5, rtol=1e-5)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("grid", "window", "size"),
    [
        ((16, 15), (14, 14), 80),
        ((5, 7), (3, 4), 64),
        ((3, 20), (3, 20), 14),
        ((2, 64), (2, 64), 64),
        on_gpu((64, 64), (14, 14), 64),
        on_gpu((64, 64), (14, 14), 80),
        on_gpu((64, 64), (64, 64), 64),
        on_gpu((64, 64), (64, 64), 80),
    ],
)
def test_grid_attention(cuda, grid, window, size, dtype):
    qkv = randn(2, *grid, 3, 2, size, dtype=dtype)
    positions = Positions(*((0.2 * randn(2 * side - 1, size)).to(dtype) for side in window))
    arguments = qkv, positions, size**-0.5, 0.1 * randn(2 * size)
    assert_near(cuda.grid_attention(*arguments), reference.grid_attention(*arguments), ROUNDING[dtype])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("grid", "window", "heads"),
    [((9, 23, 37), 14, 7), ((40, 8, 22), 14, 7), ((40, 22, 5), 14, 7), ((2, 64, 64), 64, 12)],
)
def test_grid_attention_with_many_tasks_is_the_same_in_any_batch(cuda, grid, window, heads):
    """On Hopper a block goes from window to window, and may begin with the second half of one."""
    qkv = randn(*grid, 3, heads, 64, dtype=torch.float16)
    positions = Positions(*(0.2 * randn(2, 2 * window - 1, 64)).half())
    arguments = positions, 0.125, 0.1 * randn(heads * 64)
    got = cuda.grid_attention(qkv, *arguments)
    assert_near(got, reference.grid_attention(qkv, *arguments), ROUNDING[torch.float16])
    assert torch.equal(cuda.grid_attention(qkv[-1:], *arguments), got[-1:])


@pytest.mark.gpu
def test_the_keys_of_the_next_window_count_for_nothing(cuda):
    qkv = randn(1, 14, 28, 3, 1, 64, dtype=torch.float16)
    arguments = Positions(*(0.2 * randn(2, 27, 64)).half()), 0.125, randn(64)
    before = cuda.grid_attention(qkv, *arguments)
    qkv[:, :, 14:, 1:] *= 5000
    assert torch.equal(cuda.grid_attention(qkv, *arguments)[:, :, :14], before[:, :, :14])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("n", "t", "size", "grid", "causal"),
    [
        (1, 1, 8, None, False),
        (70, 77, 80, None, False),
        (150, 140, 48, None, True),
        (42, 42, 80, (3, 14), False),
        (40, 40, 20, (2, 20), False),
        (128, 128, 64, (2, 64), False),
        (20, 20, 144, (4, 5), False),
    ],
)
def test_attention(n, t, size, grid, causal, dtype):
    kernels = backend("cuda")
    q, k, v = (randn(2, length, 2, size, dtype=dtype).transpose(1, 2) for length in (n, t, t))
    bias = grid and tuple(randn(2, 2, n, side, dtype=dtype) for side in grid)
    if bias:
        bias[0][..., 0] = -torch.inf
    got, want = (each.attention(q, k, v, 0.2, bias=bias, causal=causal) for each in (kernels, reference))
    assert_near(got[0], want[0], ROUNDING[dtype])
    assert_near(got[1], want[1], 1e-5)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("size", "last"), [(1, False), (3, True)])
def test_conv_norm(cuda, size, last, dtype):
    # Large enough for the squares to overflow fp16, as ViT-H's do.
    x, weight, norm = (
        300 * randn(2, 5, 9, 72, dtype=dtype),
        randn(24, size, size, 72, dtype=dtype),
        random_norm(24),
    )
    got, want = (kernels.conv_norm(x, weight, norm, last=last) for kernels in (cuda, reference))
    assert got.dtype == want.dtype
    assert_near(got, want, ROUNDING[dtype])


def test_exact_gelu_is_within_fp32s_rounding_and_keeps_nan():
    x = torch.cat([torch.linspace(-8, 8, 509), torch.tensor([-1e4, 1e4, torch.nan])]).to(DEVICE)[:, None]
    weight = Weight(torch.ones(1, 1, device=DEVICE))
    got = backend("cuda").linear(x, weight, x.new_zeros(1), dtype=torch.float32, activation=GELU)
    torch.testing.assert_close(
        got, torch.nn.functional.gelu(x.double()).float(), rtol=1e-6, atol=2e-7, equal_nan=True
    )
