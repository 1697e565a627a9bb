"""The options that other vision transformers need, against the reference. The larger cases are theirs."""

import pytest
import torch
import torch.nn.functional as F
from kernel_cases import (
    ACTIVATIONS,
    ROUNDING,
    assert_near,
    backend,
    dequantized,
    int8_weight,
    on_gpu,
    randn,
    random_query_key,
    random_smoothing,
)

from freesam.kernels import reference
from freesam.kernels.backend import REFERENCE
from freesam.kernels.operands import GELU, Activation, Angles, Norm, Positions, Quantized, QueryKey, Weight

FP32, FP16, BF16 = torch.float32, torch.float16, torch.bfloat16
SWIGLU = Activation("silu", gated=True)

pytestmark = pytest.mark.filterwarnings("ignore:the Hopper kernels need")


def chosen(request):
    if request.param == "cuda.hopper" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs an H100 or H200")
    return backend(request.param)


@pytest.fixture(scope="module", params=["cuda", on_gpu("cuda.hopper")])
def cuda(request):
    return chosen(request)


@pytest.fixture(scope="module", params=["aten", "cuda", on_gpu("cuda.hopper")])
def kernels(request):
    return chosen(request)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def float_operands(m, n, k, dtype):
    return randn(m, k, dtype=dtype), Weight((randn(n, k) / k**0.5).to(dtype)), randn(n)


def int8_operands(m, n, k):
    return reference.quantize(randn(m, k), random_smoothing(k)), int8_weight(n, k), randn(n)


@pytest.mark.parametrize("halves", [False, True])
def test_the_reference_normalizes_q_and_k_and_then_turns_them_as_complex_numbers(halves):
    (x, weight, bias), theta, norm = float_operands(10, 48, 5, FP32), randn(5, 4), Norm(*randn(2, 2, 8), 0.1)
    axis = 1 if halves else 2
    query_key = QueryKey(8, norm, Angles(torch.stack([theta.cos(), theta.sin()], axis).flatten(1), halves))
    got = reference.linear(x, weight, bias, dtype=FP32, query_key=query_key).view(2, 5, 3, 2, 8)
    plain = F.linear(x, weight.values, bias).view_as(got)

    def as_complex(y):
        return torch.complex(*(y.chunk(2, -1) if halves else (y[..., 0::2], y[..., 1::2])))

    for i in range(2):
        want = as_complex(F.layer_norm(plain[:, :, i], (8,), norm.weight[i], norm.bias[i], 0.1))
        torch.testing.assert_close(as_complex(got[:, :, i]), want * torch.exp(1j * theta)[:, None])
    torch.testing.assert_close(got[:, :, 2], plain[:, :, 2])


@pytest.mark.parametrize(
    ("size", "norm", "pairing", "dtype"),
    [
        (64, None, "neighbours", FP16),
        (64, "rms", "halves", FP32),
        (64, "layer", None, FP16),
        (24, "layer", "halves", FP16),
        on_gpu(64, "rms", "neighbours", BF16),
    ],
)
def test_q_and_k_of_a_float_matmul(kernels, size, norm, pairing, dtype):
    operands = float_operands(2 * 35, 3 * 3 * size, 40, dtype)
    options = {"dtype": dtype, "query_key": random_query_key(size, 35, norm, pairing)}
    assert_near(kernels.linear(*operands, **options), reference.linear(*operands, **options), ROUNDING[dtype])


@pytest.mark.parametrize(
    ("batch", "tokens", "width", "pairing"),
    [
        (2, 9, 64, "halves"),
        on_gpu(1, 5184, 1024, "neighbours"),
        on_gpu(1, 201, 1024, "halves"),
        on_gpu(32, 201, 1024, "halves"),
    ],
)
def test_rotary_positions_of_an_int8_matmul(cuda, batch, tokens, width, pairing):
    operands = int8_operands(batch * tokens, 3 * width, width)
    options = {"dtype": FP16, "query_key": random_query_key(64, tokens, None, pairing)}
    assert_near(cuda.linear(*operands, **options), reference.linear(*operands, **options), 1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize(("n", "norm"), [(3072, "layer"), (3072, "rms"), (1024, None), (200, None)])
def test_rows_have_the_same_result_among_few_others_or_many(cuda, n, norm):
    """On Hopper, the number of rows decides the tile, and whether the weights are stationary."""
    (rows, weight, bias), residual = int8_operands(50 * 201, n, 1024), randn(50 * 201, n, dtype=FP16)
    query_key = norm and random_query_key(64, 201, norm, "halves")

    def first(count, kernels=cuda):
        some = Quantized(rows.values[:count], rows.scales[:, :count].contiguous(), rows.group)
        options = {"query_key": query_key} if norm else {"residual": residual[:count]}
        return kernels.linear(some, weight, bias, dtype=FP16, **options)

    whole = first(50 * 201)
    assert_near(whole, first(50 * 201, reference), 1e-3)
    for count in (201, 11 * 201, 40 * 201):
        assert torch.equal(first(count), whole[:count])


@pytest.mark.parametrize("dtype", [FP32, FP16])
@pytest.mark.parametrize("activation", ACTIVATIONS[1:], ids=str)
def test_activations_of_a_float_matmul(kernels, activation, dtype):
    x, weight, bias = float_operands(70, 272, 40, dtype)
    bias[:4] = torch.tensor([-300, -30, 12, 30])
    got, want = (
        one.linear(x, weight, bias, dtype=dtype, activation=activation) for one in (kernels, reference)
    )
    assert_near(got, want, ROUNDING[dtype])


@pytest.mark.parametrize(
    ("m", "width", "hidden", "activation"),
    [
        (70, 64, 300, Activation("tanh_gelu")),
        (5, 40, 170, SWIGLU),
        on_gpu(5184, 1024, 4736, GELU),
        on_gpu(729, 1152, 4304, Activation("tanh_gelu")),
        on_gpu(201, 1024, 4096, Activation("quick_gelu")),
        on_gpu(2 * 1029, 1024, 2736, SWIGLU),
    ],
    ids=str,
)
def test_an_int8_mlp_whose_last_group_is_short_or_whose_rows_are_few(cuda, m, width, hidden, activation):
    first = *int8_operands(m, 2 * hidden if activation.gated else hidden, width), random_smoothing(hidden)
    got = cuda.linear_quantize(*first, activation=activation)
    want = reference.linear_quantize(*first, group=got.group, activation=activation)
    assert_near(got.scales, want.scales, 2e-3)
    assert_near(dequantized(got), dequantized(want), 4e-3, 1e-2)
    second = got, int8_weight(width, hidden), randn(width)
    options = {"dtype": FP16, "residual": randn(m, width, dtype=FP16)}
    assert_near(cuda.linear(*second, **options), reference.linear(*second, **options), 1e-3)


def test_rms_norm_keeps_the_mean_and_its_squares_do_not_overflow(kernels):
    x, norm = (300 * randn(7, 200) + 200).half(), Norm(1 + 0.2 * randn(200), None, 1e-6)
    want = x.float() * x.float().square().mean(1, keepdim=True).rsqrt() * norm.weight
    assert_near(kernels.layer_norm(x, norm), want, 1e-3)


def test_quantize_after_an_rms_norm(cuda):
    operands = randn(19, 320, dtype=FP16) + 1, random_smoothing(320), Norm(1 + 0.2 * randn(320), None, 1e-6)
    got, want = cuda.quantize(*operands), reference.quantize(*operands)
    assert_near(got.scales, want.scales, 1e-3)
    assert (got.values.int() - want.values.int()).abs().max() <= 1


@pytest.mark.parametrize(
    ("grid", "window", "heads", "size", "dtype"),
    [
        ((2, 1, 21), (1, 21), 2, 64, FP16),
        ((1, 1, 70), (1, 70), 2, 72, FP16),
        ((2, 8, 16), (8, 8), 1, 64, FP16),
        ((1, 6, 4), (3, 2), 2, 20, FP32),
        on_gpu((1, 72, 72), (24, 24), 16, 64, FP16),
        on_gpu((1, 72, 72), (72, 72), 16, 64, FP16),
        on_gpu((32, 1, 201), (1, 201), 16, 64, FP16),
        on_gpu((4, 1, 729), (1, 729), 16, 72, FP16),
        on_gpu((12, 1, 50), (1, 50), 12, 64, FP16),
        on_gpu((50, 1, 50), (1, 50), 12, 56, FP16),
        on_gpu((11, 1, 257), (1, 257), 12, 96, BF16),
        on_gpu((11, 1, 130), (1, 130), 12, 64, BF16),
        on_gpu((3, 32, 48), (16, 24), 12, 80, FP16),
    ],
    ids=str,
)
def test_tiled_attention(kernels, grid, window, heads, size, dtype):
    qkv = randn(*grid, 3, heads, size, dtype=dtype)
    got = kernels.tiled_attention(qkv, window, size**-0.5)
    want = reference.window_attention(qkv, window, size**-0.5, qkv.new_zeros(heads * size))
    assert_near(got, want, ROUNDING[dtype])


@pytest.mark.gpu
def test_an_images_attention_is_the_same_in_any_batch(cuda):
    """On Hopper, the batch decides how many warp groups run, and whether they work alone."""
    qkv = randn(11, 1, 130, 3, 12, 64, dtype=BF16)
    alone, together = (cuda.tiled_attention(x, (1, 130), 0.125) for x in (qkv[-1:], qkv))
    assert torch.equal(alone, together[-1:])


def far_from_zero(grid, size, slope, heads=2):
    """qkv whose scores start near -200 and change by `slope` from each key to the next, or by half as much
    for every other query."""
    qkv = randn(*grid, 3, heads, size)
    q, k, _ = qkv.flatten(1, 2).unbind(2)
    q[..., 0] = size**0.5
    q[:, ::2, :, 0] /= 2
    k[..., 0] = slope * torch.arange(k.shape[1], device=k.device)[:, None] - 200
    return qkv.half()


# Hopper's softmax keeps a row's old maximum until the exponentials outgrow fp16.
@pytest.mark.parametrize("slope", [-0.1, 0.01, 0.1, 1.0])
@pytest.mark.parametrize("grid", [(1, 1, 50), on_gpu((2, 1, 330)), on_gpu((33, 1, 330))], ids=str)
def test_tiled_attention_follows_a_maximum_that_moves(cuda, grid, slope):
    qkv = far_from_zero(grid, 64, slope)
    got, want = (one.tiled_attention(qkv, grid[1:], 0.125) for one in (cuda, REFERENCE))
    assert_near(got, want, ROUNDING[FP16])
    assert torch.equal(cuda.tiled_attention(qkv[-1:], grid[1:], 0.125), got[-1:])


@pytest.mark.gpu
@pytest.mark.parametrize("slope", [-0.1, 0.01, 0.1])
@pytest.mark.parametrize("heads", [2, 12])  # on Hopper, two warp groups and three
def test_global_attention_follows_a_maximum_that_moves(cuda, heads, slope):
    qkv, bias = far_from_zero((1, 64, 64), 64, slope, heads), 0.1 * randn(64 * heads)
    positions = Positions(*0.1 * randn(2, 127, 64, dtype=FP16))
    for name, second in ("window_attention", (64, 64)), ("grid_attention", positions):
        got, want = (getattr(one, name)(qkv, second, 0.125, bias) for one in (cuda, REFERENCE))
        assert_near(got, want, ROUNDING[FP16])
