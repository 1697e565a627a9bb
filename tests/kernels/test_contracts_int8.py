"""The LLM.int8 operations against their formulas, and the layer made of them."""

import copy

import pytest
import torch
from contract_cases import exact_matmul, int8, on_each_device, seed, spread  # noqa: F401
from kernel_cases import backend
from torch import nn

from freesam import FreesamError
from freesam.int8_ops import LLMInt8Linear, double_quant, extract_outliers, igemmlt, mm_dequant, transform
from freesam.kernels import dispatch


def assert_same(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0)


@on_each_device
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("threshold", [0.0, 2.5])
def test_double_quant(threshold, dtype, device):
    a = torch.randn(301, 515, dtype=dtype, device=device)
    a[7, 9] = 2.5  # not above the threshold
    given = spread(a)
    out_row, out_col, row_stats, col_stats, coo = double_quant(given, threshold=threshold)
    assert_same(given, a)
    if threshold:
        entries = [(i, j, x) for i, row in enumerate(a.tolist()) for j, x in enumerate(row) if abs(x) > 2.5]
        assert coo == tuple(map(list, zip(*entries, strict=True)))
        a[coo[0], coo[1]] = 0
    else:
        assert coo is None
    assert_same(row_stats, a.abs().amax(1))
    assert_same(col_stats, a.abs().amax(0))
    assert_same(out_row, torch.round(a / row_stats[:, None] * 127).to(torch.int8))
    assert_same(out_col, torch.round(a / col_stats * 127).to(torch.int8))


@on_each_device
def test_double_quant_of_ties_and_zeros(device):
    a = torch.tensor([[254.0, 1, 3, 5, -1, -3, 0], [0] * 7], device=device)
    out_row, out_col, *_, coo = double_quant(a, threshold=300)
    assert out_row.tolist() == [[127, 0, 2, 2, 0, -2, 0], [0] * 7]
    assert out_col.tolist() == [[127, 127, 127, 127, -127, -127, 0], [0] * 7]
    assert coo == ([], [], [])


@on_each_device
@pytest.mark.parametrize("dtype", [torch.int8, torch.float16, torch.int64])
def test_double_quant_fills_buffers(dtype, device):
    a = torch.randn(5, 8, device=device)
    buffers = torch.ones_like(a, dtype=dtype), spread(torch.ones_like(a, dtype=dtype))
    results = double_quant(a, out_row=buffers[0], out_col=buffers[1])
    for got, buffer, want in zip(results, buffers, double_quant(a), strict=False):
        assert got is buffer
        assert_same(got, want.to(dtype))


def test_double_quant_of_a_batch():
    a = torch.randn(3, 5, 8)
    *got, coo = double_quant(a, threshold=1.5)
    *want, want_coo = double_quant(a.view(15, 8), threshold=1.5)
    assert [x.shape for x in got] == [a.shape, a.shape, (3, 5), (8,)]
    assert_same([x.flatten() for x in got], [x.flatten() for x in want])
    assert coo == want_coo


@on_each_device
def test_transform(device):
    a = int8(5, 9, device=device)
    assert_same(transform(a)[0], a)
    assert_same(transform(a, transpose=True)[0], a.T)


@on_each_device
@pytest.mark.parametrize(
    ("rows", "n", "k"),
    [((1,), 1, 1), ((5,), 7, 1), ((9,), 1, 33), ((1,), 67, 45), ((131,), 67, 45), ((3, 50), 256, 1024)],
)
def test_igemmlt(rows, n, k, device):
    a, b = int8(*rows, k, device=device), int8(n, k, device=device)
    want = exact_matmul(a, b)
    assert_same(igemmlt(a, b)[0], want)
    assert_same(igemmlt(a.mT.contiguous().mT, b.T.contiguous().T)[0], want)
    out = spread(torch.ones_like(want))
    assert igemmlt(spread(a), spread(b), out=out)[0] is out
    assert_same(out, want)


@on_each_device
@pytest.mark.parametrize("fallback", [False, True])
def test_igemmlt_is_exact_beyond_fp32(fallback, device):
    a = torch.tensor([[127], [-128], [-127]], dtype=torch.int8, device=device).repeat(1, 16385)
    a = torch.cat([a, int8(20, 16385, device=device)])
    with (
        dispatch.using(backend("reference") if fallback else dispatch.backend(a.device)),
        torch.autocast(device),
    ):
        assert_same(igemmlt(a, a)[0], exact_matmul(a, a))


def test_the_triton_kernel_serves():
    a, b = (int8(rows, 45, device="cuda" if torch.cuda.is_available() else "cpu") for rows in (131, 67))
    with dispatch.using(backend("cuda")):
        assert_same(igemmlt(a, b)[0], exact_matmul(a, b))


@on_each_device
@pytest.mark.parametrize("rows", [(150,), (3, 50)])
@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_mm_dequant(dtype, biased, rows, device):
    a, b = (torch.randn(*shape, 1024, dtype=dtype, device=device) for shape in (rows, (256,)))
    (a, _, row_stats, *_), (b, _, col_stats, *_) = double_quant(a), double_quant(b)
    bias = torch.randn(256, dtype=dtype, device=device) if biased else None
    c, state = igemmlt(a, b)
    want = c.view(150, 256).float() * (row_stats.view(150, 1).float() / 127) * (col_stats.float() / 127)
    want = (want + bias if biased else want).bfloat16()
    assert mm_dequant.output_dtype == torch.bfloat16
    for got in (
        mm_dequant(c, state, row_stats, col_stats, bias=bias),
        mm_dequant(spread(c), None, spread(row_stats.flatten()), spread(col_stats), bias=bias),
        mm_dequant(c.view(150, 256).T.contiguous().T, None, row_stats, col_stats, bias=bias),
    ):
        torch.testing.assert_close(got, want, atol=1.6e-2, rtol=1e-5)


def test_mm_dequant_follows_its_output_dtype(monkeypatch):
    monkeypatch.setattr(mm_dequant, "output_dtype", torch.float32)
    c = torch.tensor([[12345, -1]], dtype=torch.int32)
    assert_same(mm_dequant(c, None, torch.tensor([127.0]), torch.tensor([127.0, 127])), c.float())


@on_each_device
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_extract_outliers(dtype, device):
    a, state = transform(int8(4096, 16384, device=device))
    idx = torch.tensor([16383, 0, 77, 77, -2, 9000], dtype=dtype, device=device)
    for matrix, columns in (a, idx), (a.T, spread(idx[1:5])):
        got = extract_outliers(matrix, state, columns)
        assert got.is_contiguous()
        assert_same(got, torch.stack([matrix[:, j] for j in columns.tolist()], 1))
    with pytest.raises(FreesamError, match=r"^idx holds 16384"):
        extract_outliers(a, state, idx + 1)


@on_each_device
@pytest.mark.parametrize(("m", "k"), [(0, 4), (4, 0)])
def test_empty_inputs(m, k, device):
    a, _, stats, col_stats, _ = double_quant(torch.ones(m, k, device=device), threshold=2)
    assert_same(col_stats, torch.zeros(k, device=device))
    got = mm_dequant(*igemmlt(a, int8(3, k, device=device)), stats, torch.ones(3, device=device))
    assert_same(got, got.new_zeros(m, 3))
    assert extract_outliers(a, None, torch.arange(0, device=device)).shape == (m, 0)


@on_each_device
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@torch.no_grad()
def test_the_layer_keeps_outliers_from_coarsening_the_rest(dtype, device):
    linear = nn.Linear(1024, 256, device=device)
    x = torch.randn(3, 50, 1024, device=device).to(dtype)
    x[..., 5] = 200
    linear.weight[:, 5] = 0
    want = linear(x.float())

    def error(threshold):
        got = LLMInt8Linear(linear, threshold=threshold)(x)
        assert got.dtype == dtype
        return (got - want).norm() / want.norm()

    assert error(6.0) < 0.012
    assert error(0) > 0.1


@torch.no_grad()
def test_the_layer_multiplies_outliers_in_floating_point():
    layer = LLMInt8Linear(nn.Linear(16, 8, bias=False), threshold=1e-9)
    x = torch.randn(4, 16)
    torch.testing.assert_close(layer(x), x @ (layer.weight * layer.weight_stats[:, None] / 127).T)


def test_the_layer_survives_casts_copies_and_loading():
    layer, other = (LLMInt8Linear(nn.Linear(16, 8)) for _ in range(2))
    other.load_state_dict(layer.state_dict())
    x = 4 * torch.randn(4, 16)
    assert_same(other(x), layer(x))
    assert_same(copy.deepcopy(layer).half()(x), layer(x))
    assert layer(x[0]).shape == (8,)
    assert layer(x[:0]).shape == (0, 8)


X, BYTES, SUMS = (torch.ones(2, 3, dtype=dtype) for dtype in (torch.float32, torch.int8, torch.int32))
LAYER = LLMInt8Linear(nn.Linear(3, 2))
GOOD = {
    double_quant: {"A": X},
    transform: {"A": BYTES},
    igemmlt: {"A": BYTES, "B": BYTES},
    mm_dequant: {"C": SUMS, "state": None, "row_stats": X[:, 0], "col_stats": X[0]},
    extract_outliers: {"A": BYTES, "state": None, "idx": SUMS[0]},
    LLMInt8Linear: {"linear": nn.Linear(3, 2)},
    LAYER: {"x": X},
}


@pytest.mark.parametrize(
    ("call", "name", "value"),
    [
        (double_quant, "A", BYTES),
        (double_quant, "A", X[0]),
        (double_quant, "A", X.clone().requires_grad_()),
        (double_quant, "threshold", -1.0),
        (double_quant, "threshold", None),
        (double_quant, "out_row", BYTES.T),
        (double_quant, "out_col", BYTES.to("meta")),
        (transform, "A", BYTES[0]),
        (igemmlt, "A", X),
        (igemmlt, "B", BYTES.T),
        (igemmlt, "B", BYTES[None]),
        (igemmlt, "B", BYTES.to("meta")),
        (igemmlt, "out", SUMS),
        (igemmlt, "out", X[:, :2]),
        (mm_dequant, "C", X),
        (mm_dequant, "row_stats", X[0]),
        (mm_dequant, "col_stats", X[:, 0]),
        (mm_dequant, "col_stats", SUMS[0]),
        (mm_dequant, "bias", X),
        (mm_dequant, "bias", X[0].to("meta")),
        (mm_dequant, "bias", X[0].clone().requires_grad_()),
        (extract_outliers, "A", BYTES[0]),
        (extract_outliers, "idx", X[0]),
        (extract_outliers, "idx", [0]),
        (extract_outliers, "idx", -4 * SUMS[0]),
        (LLMInt8Linear, "linear", nn.ReLU()),
        (LLMInt8Linear, "threshold", -1),
        (LAYER, "x", X.T),
        (LAYER, "x", BYTES),
        (LAYER, "x", X.clone().requires_grad_()),
    ],
)
def test_a_bad_argument_is_named(call, name, value):
    with pytest.raises(FreesamError, match=f"^{name} "):
        call(**GOOD[call] | {name: value})
