"""Each build's kernels for Hiera against the reference."""

import math

import pytest
import torch
from cpu_cases import BOUNDS, assert_close, cpu, norm
from hypothesis import given
from hypothesis import strategies as st
from kernel_cases import assert_near
from native_builds import build  # noqa: F401

from freesam.kernels import reference
from freesam.kernels.cpu.native import library
from freesam.kernels.operands import Weight

WIDTHS = st.sampled_from([5, 24, 96, 112, 144])
HEADS = st.sampled_from([3, 24, 56, 72, 96])


@pytest.fixture(scope="module", autouse=True)
def on_build(build):  # noqa: F811
    with library.using(build):
        yield


def assert_rounded(actual, expected, steps=1):
    """After `steps` kernels that multiply in 16 bits: bf16 with AMX, and else integers."""
    assert actual.dtype == expected.dtype
    assert_near(actual, expected, (4e-3 if library.current().name == "amx" else 1e-3) * steps)


def layer(outputs, inputs):
    return Weight((torch.randn(outputs, inputs) / inputs**0.5).half()), torch.randn(outputs) / 4


@given(st.integers(1, 150), WIDTHS, st.integers(30, 100), st.booleans())
def test_linear(rows, inputs, outputs, full):
    torch.manual_seed(rows)
    x, (weight, bias) = torch.randn(inputs, rows).T, layer(outputs, inputs)
    options = {"dtype": torch.float32, "residual": torch.randn(rows, outputs) / 4 if full else None}
    assert_rounded(*(part.linear(x, weight, bias if full else None, **options) for part in (cpu, reference)))


@given(st.integers(1, 6), st.integers(1, 9), WIDTHS, st.integers(30, 100), st.booleans())
def test_norm_linear(height, width, inputs, outputs, pooled):
    torch.manual_seed(outputs)
    arguments = torch.randn(2, 2 * height, 2 * width, inputs) + 3, norm(inputs), *layer(outputs, inputs)
    assert_rounded(*(part.norm_linear(*arguments, pooled=pooled) for part in (cpu, reference)))


@given(st.integers(1, 70), WIDTHS, st.sampled_from([7, 96, 448]))
def test_mlp(rows, width, hidden):
    torch.manual_seed(rows)
    x = torch.randn(2, rows, width) / 4
    arguments = x, norm(width), *layer(hidden, width), *layer(width, hidden)
    assert_rounded(cpu.mlp(*arguments), reference.mlp(*arguments), 2)


@given(WIDTHS, st.integers(1, 3), HEADS, st.sampled_from([2, 4, 8]), st.booleans())
def test_norm_attention(width, heads, size, window, pooled):
    torch.manual_seed(size)
    qkv = torch.randn(2, 8, 16, width), norm(width), *layer(3 * heads * size, width)
    arguments = *qkv, heads, window, size**-0.5, pooled
    assert_rounded(cpu.norm_attention(*arguments), reference.norm_attention(*arguments), 2)


@given(st.tuples(*[st.integers(1, 8)] * 4), HEADS, st.booleans(), st.sampled_from([*BOUNDS, "rounded"]))
def test_window_attention(sides, size, pooled, mode):
    torch.manual_seed(size)
    height, width, *window = (2 * side - (not pooled and side % 2) for side in sides)
    qkv = torch.randn(2, height, width, 3, 2, size).to(torch.float32 if mode == "rounded" else mode)
    arguments = qkv, tuple(window), size**-0.5, torch.randn(2 * size) / 4
    actual = cpu.window_attention(*arguments, pooled=pooled, rounded=mode == "rounded")
    expected = reference.window_attention(qkv.float(), *arguments[1:], pooled=pooled).to(qkv.dtype)
    (assert_rounded if mode == "rounded" else assert_close)(actual, expected)


@pytest.mark.parametrize("slope", [-1, -0.1, 0.1, 1, 64])
def test_scores_that_climb_or_fall_through_many_blocks_of_keys(slope):
    """Weights relative to an earlier block's maximum would overflow. All operands are exact in bf16."""
    torch.manual_seed(0)
    qkv = torch.zeros(1, 24, 24, 3, 1, 8)
    qkv[:, :, :, 0, 0, 0] = torch.tensor([8.0, 0, -1]).repeat(8)
    qkv[:, :, :, 1, 0, 0] = torch.arange(24)[:, None]
    qkv[:, :, :, 2] = torch.randn(24, 24, 1, 8) + 1
    arguments = qkv, (24, 24), slope, torch.zeros(8)
    assert_rounded(cpu.window_attention(*arguments, rounded=True), reference.window_attention(*arguments))


@pytest.mark.parametrize("part", range(3))
@pytest.mark.parametrize("pooled", [False, True])
def test_nan_stays_in_its_window(part, pooled):
    qkv = torch.randn(1, 14, 28, 3, 1, 8)
    qkv[0, 12, 2, part, 0, 3] = math.nan
    arguments = qkv, (14, 14), 0.3, torch.zeros(8)
    found = cpu.window_attention(*arguments, pooled=pooled, rounded=True).isnan()
    assert torch.equal(found, reference.window_attention(*arguments, pooled=pooled).isnan())


@pytest.mark.parametrize("dtype", BOUNDS)
@pytest.mark.parametrize(("height", "width", "channels"), [(1, 1, 5), (9, 10, 96), (3, 70, 112)])
def test_stem(height, width, channels, dtype):
    torch.manual_seed(0)
    images, weight = torch.randn(2, 3, 4 * height, 4 * width), torch.randn(channels, 3, 8, 8) / 14
    arguments = [x.to(dtype) for x in (images, weight, torch.randn(height, width, channels))]
    assert_close(cpu.stem(*arguments), reference.stem(*arguments))


def test_an_image_is_the_same_in_any_batch_and_on_any_number_of_threads():
    before, qkv, first, second = norm(24), layer(72, 24), layer(96, 24), layer(24, 96)

    def encode(x):
        return cpu.mlp(cpu.norm_attention(x, before, *qkv, 2, 4, 0.3, True), before, *first, *second)

    x, threads = torch.randn(3, 8, 24, 24), torch.get_num_threads()
    whole = encode(x)
    torch.set_num_threads(5)
    try:
        assert torch.equal(encode(x[1:2]), whole[1:2])
    finally:
        torch.set_num_threads(threads)


def test_operands_of_the_wrong_size_never_reach_the_library():
    x, qkv = torch.randn(1, 8, 8, 24), layer(72, 24)
    for call in (
        lambda: cpu.norm_linear(x, norm(20), *qkv),
        lambda: cpu.norm_linear(x[:, :7], norm(24), *qkv, pooled=True),
        lambda: cpu.mlp(x, norm(24), *qkv, *layer(24, 70)),
        lambda: cpu.norm_attention(x, norm(24), *qkv, 2, 3, 0.3, False),
        lambda: cpu.window_attention(x.view(1, 8, 8, 3, 1, 8), (3, 3), 0.3, torch.zeros(8), pooled=True),
        lambda: cpu.stem(torch.zeros(1, 3, 32, 28), torch.zeros(24, 3, 8, 8), x[0]),
    ):
        with pytest.raises(ValueError, match="do not match"):
            call()
