"""Each build's quantization and int8 matmuls against the reference."""

import math

import pytest
import torch
from cpu_cases import assert_close, assert_same_rounding, cpu, int8_operands, norm, smoothing
from hypothesis import given, settings
from hypothesis import strategies as st
from kernel_cases import ACTIVATIONS, random_query_key
from native_builds import int8_build  # noqa: F401

from freesam.kernels import reference
from freesam.kernels.cpu.native import library
from freesam.kernels.operands import GELU, Quantized, QueryKey, Smoothing

ROWS = st.sampled_from([1, 2, 8, 9, 13, 49, 101])  # around the few-rows path, a tile and a block


@pytest.fixture(scope="module", autouse=True)
def on_build(int8_build):  # noqa: F811
    with library.using(int8_build):
        yield


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def exact(a, b):
    return (a.long() @ b.long().T).int()


@given(ROWS, st.integers(1, 140), st.integers(1, 70) | st.integers(760, 775) | st.just(1601))
def test_a_product_of_any_shape_is_exact(m, n, k):
    torch.manual_seed(k)
    a, b = (torch.randint(-128, 128, (k, rows), dtype=torch.int8).T for rows in (m, n))
    assert torch.equal(cpu.int8_matmul(a, b), exact(a, b))


@given(ROWS, st.integers(1, 70), st.sampled_from([5, 100, 1601]), st.integers(1, 60), st.integers(1, 60))
def test_bell_shaped_values_of_any_spread_are_exact(m, n, k, spread, other):
    """Without VNNI, most of these take the dense path and the tails the sparse one."""
    torch.manual_seed(spread)
    a, b = (
        (torch.randn(rows, k) * x).clamp(-128, 127).to(torch.int8) for rows, x in [(m, spread), (n, other)]
    )
    assert torch.equal(cpu.int8_matmul(a, b), exact(a, b))


@pytest.mark.parametrize("signs", [(1, 1), (1, -1)])
def test_parallel_rows_of_every_size_are_exact(signs):
    """Their dot product equals the product of their norms, so a bound that is too loose overflows."""
    a = (torch.arange(-128, 128)[:, None] * torch.tensor(signs).repeat(8)).to(torch.int8)
    for row in a:
        b = torch.stack([row // 2] * 35 + [row])
        assert torch.equal(cpu.int8_matmul(a, b), exact(a, b))


def test_every_pair_of_neighbours_is_exact():
    a = torch.cartesian_prod(*[torch.arange(-128, 128, dtype=torch.int8)] * 2)
    b = torch.tensor([[127, 127], [-128, -128], [127, -128]], dtype=torch.int8)
    assert torch.equal(cpu.int8_matmul(a, b), exact(a, b))


def test_large_weights_after_a_long_run_of_small_ones():
    a = (torch.arange(-127, 128, 6)[:, None] * torch.tensor([1, -1]).repeat(800)).to(torch.int8)
    b = a * (torch.arange(1600) >= 1536)
    assert torch.equal(cpu.int8_matmul(a, b), exact(a, b))


def test_a_sum_of_eight_products_that_is_just_over_16_bits():
    a = torch.tensor([[67, -65, 0, 0, 69, -61, 0, 0, 62, -61, 0, 0, 65, -61, 0, 0]] * 9, dtype=torch.int8)
    assert cpu.int8_matmul(a, a + (a == 62)).unique().tolist() == [2**15 + 1]


@pytest.mark.parametrize("rows", [8, 32])
@pytest.mark.parametrize("depth", [4, 20000])
def test_values_that_would_saturate_a_16_bit_sum(rows, depth):
    signs = torch.arange(32)[:, None] >> torch.arange(depth) % 4 & 1  # every pattern in a run of four
    values = (signs * 255 - 128).to(torch.int8)
    for a in values.split(rows):
        assert torch.equal(cpu.int8_matmul(a, values), exact(a, values))


@given(ROWS, st.integers(2, 300), st.booleans())
def test_quantize(rows, channels, normed):
    torch.manual_seed(channels)
    arguments = torch.randn(rows, channels) + 1, smoothing(channels), norm(channels) if normed else None
    assert_same_rounding(cpu.quantize(*arguments), reference.quantize(*arguments))


@given(ROWS, st.integers(1, 200), st.integers(8, 200), st.booleans())
def test_linear_and_its_epilogues(rows, channels, outputs, full):
    torch.manual_seed(outputs)
    x, weight = int8_operands(rows, channels, outputs)
    bias, after = torch.randn(outputs), smoothing(outputs)
    options = {"activation": GELU, "residual": torch.randn(outputs, rows).T} if full else {}
    arguments = x, weight, bias if full else None
    assert_close(*(part.linear(*arguments, dtype=torch.float32, **options) for part in (cpu, reference)))
    assert_same_rounding(*(part.linear_quantize(x, weight, bias, after) for part in (cpu, reference)))


@given(ROWS, st.integers(8, 100), st.sampled_from(ACTIVATIONS[1:]))
@settings(max_examples=12)
def test_the_other_activations(rows, hidden, activation):
    torch.manual_seed(hidden)
    x, weight = int8_operands(rows, 40, 2 * hidden if activation.gated else hidden)
    arguments, after = (x, weight, torch.randn(len(weight.values))), smoothing(hidden)
    arguments[2][:2] = torch.tensor([-300, 30])
    both = cpu, reference
    assert_close(*(part.linear(*arguments, dtype=torch.float32, activation=activation) for part in both))
    assert_same_rounding(*(part.linear_quantize(*arguments, after, activation=activation) for part in both))


@pytest.mark.parametrize(
    ("size", "norm_kind", "pairing"),
    [(64, None, "neighbours"), (72, "layer", "halves"), (6, "rms", "neighbours"), (20, "layer", None)],
)
def test_q_and_k(size, norm_kind, pairing):
    arguments = *int8_operands(2 * 13, 40, 3 * 2 * size), torch.randn(3 * 2 * size)
    options = {"dtype": torch.float32, "query_key": random_query_key(size, 13, norm_kind, pairing, "cpu")}
    assert_close(*(part.linear(*arguments, **options) for part in (cpu, reference)))


def test_quantize_after_an_rms_norm():
    arguments = torch.randn(9, 100) + 1, smoothing(100), norm(100)._replace(bias=None)
    assert_same_rounding(cpu.quantize(*arguments), reference.quantize(*arguments))


def test_gelu_over_its_whole_range():
    x, weight = int8_operands(1, 1, 4001)
    bias = torch.cat([torch.linspace(-20, 20, 3999), torch.tensor([-1e4, 1e4])])
    y = cpu.linear(x._replace(scales=x.scales * 0), weight, bias, dtype=torch.float32, activation=GELU)[0]
    torch.testing.assert_close(y, torch.nn.functional.gelu(bias.double()).float(), rtol=1e-6, atol=5e-7)


def test_nan_reaches_its_own_row_and_no_other():
    x = torch.randn(12, 100)
    x[3, 70] = math.nan
    rows = cpu.quantize(x, smoothing(100))
    _, weight = int8_operands(1, 100, 30)
    hidden = cpu.linear_quantize(rows, weight, torch.zeros(30), smoothing(30))
    assert rows.scales[0].isnan().nonzero().tolist() == hidden.scales[0].isnan().nonzero().tolist() == [[3]]


def test_a_row_is_the_same_in_any_batch_and_on_any_number_of_threads(set_threads):
    x, weight = int8_operands(130, 100, 70)
    bias = torch.randn(70)

    def run(rows):
        some = Quantized(x.values[rows], x.scales[:, rows], x.group)
        return cpu.linear(some, weight, bias, dtype=torch.float32, activation=GELU)

    whole = run(slice(None))
    for threads, rows in [(1, slice(5, 6)), (3, slice(7, 12)), (7, slice(1, 120))]:
        set_threads(threads)
        assert torch.equal(run(rows), whole[rows])


def test_operands_of_the_wrong_size_never_reach_the_library():
    x, weight = int8_operands(3, 64, 8)
    for call in (
        lambda: cpu.linear(x, weight, torch.zeros(7), dtype=torch.float32),
        lambda: cpu.linear(x, weight, None, dtype=torch.float32, query_key=QueryKey(4)),
        lambda: cpu.int8_matmul(x.values, weight.values[:, :60]),
        lambda: cpu.quantize(torch.ones(2, 64), Smoothing(torch.ones(60), torch.ones(60))),
    ):
        with pytest.raises(ValueError, match="do not match"):
            call()
