"""Each build's attention against the reference."""

import math

import pytest
import torch
from cpu_cases import assert_close, cpu, grid_operands
from hypothesis import given
from hypothesis import strategies as st
from native_builds import build  # noqa: F401

from freesam.kernels import reference
from freesam.kernels.cpu.native import library

MODES = st.sampled_from(
    [(torch.float32, False), (torch.float32, True), (torch.float16, False), (torch.bfloat16, False)]
)
SIDES = st.tuples(st.integers(1, 15), st.integers(1, 15))


@pytest.fixture(scope="module", autouse=True)
def on_build(build):  # noqa: F811
    with library.using(build):
        yield


def assert_near(actual, expected, rounded):
    if not rounded:
        return assert_close(actual, expected)
    # A quarter of what bf16 is allowed. Where the values cancel, their own rounding is what is left.
    assert (actual - expected).norm() <= max(1e-3 * expected.norm(), 2e-4 * expected.numel() ** 0.5)


@given(MODES, st.integers(1, 150), SIDES, st.sampled_from([1, 14, 33, 80, 136]), st.booleans(), st.booleans())
def test_attention(mode, queries, keys, depth, biased, causal):
    (dtype, rounded), _ = mode, torch.manual_seed(queries)
    q = torch.randn(2, queries, 2, depth).to(dtype).transpose(1, 2)
    k, v = torch.randn(2, 1, 2, depth, math.prod(keys)).to(dtype).mT
    bias = tuple(torch.randn(2, 2, queries, side).to(dtype) for side in keys) if biased else None
    arguments, options = (q, k, v, -(depth**-0.5)), {"bias": bias, "causal": causal}
    results = cpu.attention(*arguments, **options, rounded=rounded)
    for actual, expected in zip(results, reference.attention(*arguments, **options), strict=True):
        assert_near(actual, expected, rounded)


@given(MODES, SIDES, SIDES, st.sampled_from([3, 14, 64]))
def test_grid_attention(mode, grid, window, depth):
    (dtype, rounded), _ = mode, torch.manual_seed(depth)
    arguments = grid_operands(2, grid, window, 2, depth, dtype)
    assert_near(
        cpu.grid_attention(*arguments, rounded=rounded), reference.grid_attention(*arguments), rounded
    )


def both_ways(qkv, positions, scale, bias):
    """Rounded results and the reference's, with the positions and without."""
    for name, where in ("grid_attention", positions), ("window_attention", positions.window):
        attend, exact = getattr(cpu, name), getattr(reference, name)
        yield attend(qkv, where, scale, bias, rounded=True), exact(qkv, where, scale, bias)


@pytest.mark.parametrize(
    ("grid", "window", "depth"), [((32, 32), (32, 32), 64), ((30, 5), (31, 35), 14), ((35, 9), (33, 32), 80)]
)
def test_a_window_of_many_keys_is_as_close_as_bytes_allow(grid, window, depth):
    """q, k, v and the weights each add an error of about 0.7% to an average of random values."""
    torch.manual_seed(depth)
    qkv, positions, scale, bias = grid_operands(1, grid, window, 1, depth)
    for actual, expected in both_ways(qkv, positions, scale, bias):
        assert (actual - expected).norm() <= 0.02 * (expected - bias).norm()


def test_what_many_keys_have_in_common_costs_no_precision():
    torch.manual_seed(0)
    qkv, positions, scale, bias = grid_operands(1, (32, 32), (32, 32), 1, 16)
    qkv[:, :, :, 1] += 30 * torch.randn(16)
    actual, expected = next(both_ways(qkv, positions, scale, bias))
    assert (actual - expected).norm() <= 0.02 * (expected - bias).norm()


@pytest.mark.parametrize("large", [0, 1])
def test_an_outlier_channel_of_q_or_k_costs_many_keys_no_precision(large):
    torch.manual_seed(0)
    qkv, positions, scale, bias = grid_operands(1, (32, 32), (32, 32), 1, 16)
    qkv[:, :, :, large, :, 3] *= 50
    qkv[:, :, :, 1 - large, :, 3] /= 50
    positions.height[:, 3] = positions.width[:, 3] = 0
    actual, expected = next(both_ways(qkv, positions, scale, bias))
    assert (actual - expected).norm() <= 0.02 * (expected - bias).norm()


def test_many_keys_that_are_each_under_a_rounding_step_keep_their_mass():
    qkv = torch.zeros(1, 32, 32, 3, 1, 4)
    qkv[..., 0, :, 0], qkv[..., 2, :, :] = 1, 1
    qkv[0, ::4, 0, 1, 0, 0] = 7  # one key of every 128 has 1,100 times the others' weight
    qkv[0, ::4, 0, 2] = 0
    arguments = qkv, (32, 32), 1.0, torch.zeros(4)
    actual, expected = cpu.window_attention(*arguments, rounded=True), reference.window_attention(*arguments)
    torch.testing.assert_close(actual, expected, rtol=0.03, atol=0)


@pytest.mark.parametrize("part", range(3))
def test_nan_among_many_keys_is_kept(part):
    qkv, *rest = grid_operands(1, (3, 4), (32, 32), 2, 8)
    qkv[0, 1, 2, part, 1, 3] = math.nan
    for actual, expected in both_ways(qkv, *rest):
        assert torch.equal(actual.isnan(), expected.isnan())


@pytest.mark.parametrize("depth", [4, 64, 256])
@pytest.mark.parametrize("sign", [1, -1])
def test_values_that_would_overflow_a_sum(depth, sign):
    """Every channel and every weight is at its integer limit."""
    q = torch.ones(1, 1, 3, depth)
    k, v = sign * torch.ones(1, 1, 300, depth), sign * 1e4 * torch.ones(1, 1, 300, depth)
    out, lse = cpu.attention(q, k, v, 1.0, rounded=True)
    torch.testing.assert_close(out, v[:, :, :3], rtol=2e-4, atol=0)
    torch.testing.assert_close(lse, torch.full_like(lse, sign * depth + math.log(300)), rtol=1e-4, atol=1e-3)


def test_a_long_flat_row_beside_one_peak_loses_no_mass():
    k, v = torch.zeros(1, 1, 8192, 4), torch.ones(1, 1, 8192, 4)
    k[0, 0, 0, 0], v[0, 0, 0] = 10, 0  # every other key has less than a rounding step of its weight
    arguments = torch.ones(1, 1, 1, 4), k, v, 1.0
    out, wanted = cpu.attention(*arguments, rounded=True)[0], reference.attention(*arguments)[0]
    torch.testing.assert_close(out, wanted, rtol=0.02, atol=0)


@pytest.mark.parametrize("rounded", [False, True])
def test_a_masked_block_counts_for_nothing_and_nan_is_kept(rounded):
    torch.manual_seed(0)
    q, (k, v) = torch.randn(1, 1, 5, 8), torch.randn(2, 1, 1, 300, 8)
    bias = torch.tensor([-math.inf, 0]).expand(1, 1, 5, 2), torch.zeros(1, 1, 5, 150)
    out = cpu.attention(q, k, v, 0.3, bias=bias, rounded=rounded)[0]
    assert_near(out, reference.attention(q, k[:, :, 150:], v[:, :, 150:], 0.3)[0], rounded)
    for index in range(3):
        operands = [q.clone(), k.clone(), v.clone()]
        operands[index][0, 0, 2, 3] = math.nan
        found = cpu.attention(*operands, 0.3, rounded=rounded)[0].isnan()
        assert torch.equal(found, reference.attention(*operands, 0.3)[0].isnan())


def test_an_image_is_the_same_in_any_batch_and_on_any_number_of_threads():
    qkv, *rest = grid_operands(3, (9, 9), (7, 7), 2, 16)
    whole, before = cpu.grid_attention(qkv, *rest, rounded=True), torch.get_num_threads()
    torch.set_num_threads(5)
    try:
        assert torch.equal(cpu.grid_attention(qkv[1:2], *rest, rounded=True), whole[1:2])
    finally:
        torch.set_num_threads(before)
