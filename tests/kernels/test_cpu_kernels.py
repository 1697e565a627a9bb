"""The CPU backend against the reference."""

import inspect
import os
import platform
import subprocess
import sys
import warnings

import pytest
import torch
from cpu_cases import (
    BOUNDS,
    assert_close,
    assert_same_rounding,
    cpu,
    grid_operands,
    int8_operands,
    norm,
    smoothing,
)
from hypothesis import given
from hypothesis import strategies as st
from kernel_cases import ACTIVATIONS, random_query_key
from places import ROOT
from torch.utils._python_dispatch import TorchDispatchMode

from freesam.errors import FallbackWarning
from freesam.kernels import reference
from freesam.kernels.cpu import floats, int8
from freesam.kernels.cpu.native import library
from freesam.kernels.operands import GELU, Quantized, Smoothing, Weight

needs_onednn = pytest.mark.skipif(bool(floats.onednn_missing()), reason="needs oneDNN on x86-64")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(scope="module", autouse=True, params=["best", "torch"])
def kernels(request):
    """Every test runs on the native library, where there is one, and on torch."""
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "torch":
            patch.setenv(library.SETTING, "torch")
        library.choose.cache_clear()
        with library.using(library.choose().library):
            yield
    library.choose.cache_clear()


on_torch = pytest.mark.parametrize("kernels", ["torch"], indirect=True)


@pytest.mark.parametrize("name", reference.__all__)
def test_signatures_match_the_reference(name):
    def parameters(module):
        found = inspect.signature(getattr(module, name)).parameters.values()
        return [parameter for parameter in found if parameter.name not in ("group", "steps", "attend")]

    assert parameters(cpu) == parameters(reference)


@pytest.mark.parametrize("dtype", BOUNDS)
@pytest.mark.parametrize("normed", [False, True])
@pytest.mark.parametrize(("rows", "channels"), [(1, 64), (37, 100), (1100, 192)])
def test_quantize(rows, channels, normed, dtype):
    arguments = torch.randn(rows, channels).to(dtype), smoothing(channels), norm(channels) if normed else None
    assert_same_rounding(cpu.quantize(*arguments), reference.quantize(*arguments))


def test_a_row_of_zeros_stays_zero():
    result = cpu.quantize(torch.zeros(2, 64), Smoothing(torch.ones(64), torch.zeros(64)))
    assert not result.values.any()
    assert not result.scales.any()


@pytest.mark.parametrize("dtype", BOUNDS)
@pytest.mark.parametrize("group", [None, 128])
@pytest.mark.parametrize(("rows", "channels", "outputs"), [(1, 64, 1), (37, 300, 50), (1100, 192, 130)])
def test_int8_linear(rows, channels, outputs, group, dtype):
    x, weight = int8_operands(rows, channels, outputs, group)
    residual = torch.randn(rows, outputs).to(dtype)
    for bias, options in [(None, {}), (torch.randn(outputs), {"activation": GELU, "residual": residual})]:
        expected = reference.linear(x, weight, bias, dtype=dtype, **options)
        assert_close(cpu.linear(x, weight, bias, dtype=dtype, **options), expected)


@pytest.mark.parametrize("dtype", BOUNDS)
@pytest.mark.parametrize(("rows", "channels", "outputs"), [(1, 7, 3), (600, 100, 50)])
def test_float_linear(rows, channels, outputs, dtype):
    x, weight = torch.randn(channels, rows).to(dtype).T, Weight(torch.randn(outputs, channels).to(dtype))
    residual = torch.randn(rows, outputs).to(dtype)
    for bias, options in [
        (None, {}),
        (torch.randn(outputs).to(dtype), {"activation": GELU, "residual": residual}),
    ]:
        expected = reference.linear(x, weight, bias, dtype=dtype, **options)
        assert_close(cpu.linear(x, weight, bias, dtype=dtype, **options), expected)


@pytest.mark.parametrize("is_int8", [False, True])
def test_a_gated_activation_and_the_steps_on_q_and_k_over_several_slices_of_rows(is_int8):
    floats = torch.randn(600, 40), Weight(torch.randn(48, 40))
    arguments, swiglu = (
        (*(int8_operands(600, 40, 48) if is_int8 else floats), torch.randn(48)),
        ACTIVATIONS[-1],
    )
    for options in ({"activation": swiglu}, {"query_key": random_query_key(8, 200, "rms", "halves", "cpu")}):
        assert_close(*(part.linear(*arguments, dtype=torch.float32, **options) for part in (cpu, reference)))
    if is_int8:
        arguments += (smoothing(24),)
        assert_same_rounding(
            *(one.linear_quantize(*arguments, activation=swiglu) for one in (cpu, reference))
        )


@pytest.mark.parametrize("window", [(3, 4), (6, 8)])
def test_tiled_attention(window):
    arguments = torch.randn(2, 6, 8, 3, 2, 24), window, 0.2
    assert_close(cpu.tiled_attention(*arguments), reference.tiled_attention(*arguments))


@given(rows=st.integers(1, 600), channels=st.integers(1, 200), outputs=st.integers(1, 200))
def test_int8_linear_quantize_on_any_shape(rows, channels, outputs):
    torch.manual_seed(rows)
    arguments = *int8_operands(rows, channels, outputs), torch.randn(outputs), smoothing(outputs)
    assert_same_rounding(cpu.linear_quantize(*arguments), reference.linear_quantize(*arguments))


@pytest.mark.parametrize("rows", [1, 5, 512])
@pytest.mark.parametrize(
    "make", [None, pytest.param(int8.SplitMatmul, marks=needs_onednn), int8.WidenedMatmul]
)
def test_int8_products_are_exact_on_extreme_values(make, rows):
    extremes = torch.tensor([-128, -127, -65, -1, 0, 64, 127, 127], dtype=torch.int8)
    x, values = (extremes[torch.randint(8, (count, 768))] for count in (rows, 200))
    x[0], values[0], values[1], values[2] = 127, 127, -128, 0
    matmul = (make or int8.method().make)(values, torch.ones(200))
    assert torch.equal(matmul(x).double(), x.double() @ values.double().T)


@needs_onednn
@on_torch
@pytest.mark.slow
def test_int8_products_without_vnni():
    """The int8 tests again, where oneDNN's 16-bit sums saturate."""
    tests = f"['-qx', '-p', 'no:cacheprovider', '-k', 'int8 and not best and not without_vnni', {__file__!r}]"
    program = (
        "import pytest; from freesam.kernels.cpu import int8;"
        "assert int8.method().make is int8.SplitMatmul, int8.method();"
        f"raise SystemExit(pytest.main({tests}))"
    )
    limits = {"ONEDNN_MAX_CPU_ISA": "AVX2", "ATEN_CPU_CAPABILITY": "avx2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"}
    run = subprocess.run(
        [sys.executable, "-c", program],
        env=os.environ | limits,
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout + run.stderr


@pytest.fixture
def unprobed():
    caches = floats.onednn_missing, floats.has_bf16, int8.method, int8._warn_once
    for cache in caches:
        cache.cache_clear()
    yield
    for cache in caches:
        cache.cache_clear()


@pytest.mark.parametrize(
    ("owner", "name", "replacement", "reason"),
    [
        (platform, "machine", lambda: "arm64", "arm64"),
        pytest.param(torch.backends.mkldnn, "is_available", lambda: False, "without", marks=needs_onednn),
        pytest.param(int8, "_is_exact", lambda make: False, "not exact", marks=needs_onednn),
    ],
)
@on_torch
def test_a_fallback_is_correct_and_says_so_once(unprobed, monkeypatch, owner, name, replacement, reason):
    monkeypatch.setattr(owner, name, replacement)
    assert reason in dict(cpu.describe(torch.device("cpu")))["int8 matmuls"]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            arguments = *int8_operands(9, 100, 20), torch.randn(20), smoothing(20)
            assert_same_rounding(cpu.linear_quantize(*arguments), reference.linear_quantize(*arguments))
    assert [(w.category, reason in str(w.message)) for w in caught] == [(FallbackWarning, True)]
    arguments = grid_operands(1, (32, 32), (32, 32), 2, 8)
    assert_close(cpu.grid_attention(*arguments), reference.grid_attention(*arguments))


@pytest.mark.parametrize("dtype", BOUNDS)
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize(("queries", "keys"), [(1, (1, 1)), (50, (3, 7)), (700, (30, 33))])
def test_attention(queries, keys, biased, causal, dtype):
    q = torch.randn(2, 2, 14, queries).to(dtype).mT
    k, v = torch.randn(2, 2, 2, keys[0] * keys[1], 14).to(dtype)
    bias = tuple(torch.randn(2, 2, queries, size).to(dtype) for size in keys) if biased else None
    expected = reference.attention(q, k, v, 0.3, bias=bias, causal=causal)
    for actual, twin in zip(cpu.attention(q, k, v, 0.3, bias=bias, causal=causal), expected, strict=True):
        assert_close(actual, twin)


@pytest.mark.parametrize("dtype", BOUNDS)
@pytest.mark.parametrize(
    ("grid", "window", "depth"),
    [((20, 17), (14, 14), 80), ((8, 8), (8, 8), 64), ((33, 35), (33, 35), 14), ((40, 30), (32, 33), 8)],
)
def test_grid_attention(grid, window, depth, dtype):
    arguments = grid_operands(2, grid, window, 2, depth, dtype)
    assert_close(cpu.grid_attention(*arguments), reference.grid_attention(*arguments))


sizes = st.tuples(st.integers(1, 9), st.integers(1, 9))


@given(grid=sizes, window=sizes, heads=st.integers(1, 3), depth=st.integers(1, 20))
def test_grid_attention_on_any_shape(grid, window, heads, depth):
    torch.manual_seed(depth)
    arguments = grid_operands(1, grid, window, heads, depth)
    assert_close(cpu.grid_attention(*arguments), reference.grid_attention(*arguments))


def test_global_attention_never_holds_a_whole_bias():
    counts = []

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            counts.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    arguments = grid_operands(1, (64, 64), (64, 64), 2, 8)
    with Counting():
        cpu.grid_attention(*arguments)
    assert 0 < max(counts) <= 4096 * 4096 // 16


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("size", [1, 3])
def test_conv_norm(size, last):
    arguments = torch.randn(2, 5, 7, 24), torch.randn(16, size, size, 24), norm(16)
    assert_close(cpu.conv_norm(*arguments, last=last), reference.conv_norm(*arguments, last=last))


def test_conv_norm_with_a_stride_and_a_bias_of_any_layout():
    arguments = torch.randn(1, 6, 9, 4), torch.randn(16, 3, 3, 4), norm(16)
    options = {"bias": torch.randn(32)[::2], "stride": 2, "gelu": True}
    assert_close(cpu.conv_norm(*arguments, **options), reference.conv_norm(*arguments, **options))


def test_an_image_does_not_depend_on_its_batch():
    _, positions, scale, value_bias = grid_operands(1, (1, 1), (14, 14), 2, 32)
    stem, neck = Weight(torch.randn(64, 48)), torch.randn(8, 3, 3, 64)
    (_, wide), (_, square), before, after = (
        int8_operands(1, 64, 192),
        int8_operands(1, 64, 64),
        norm(64),
        norm(8),
    )
    smooth = smoothing(64)

    def encode(images):
        x = cpu.linear(images.flatten(0, 2), stem, None, dtype=torch.float32)
        x = cpu.linear_quantize(cpu.quantize(x, smooth, before), square, value_bias, smooth)
        qkv = cpu.linear(x, wide, None, dtype=torch.float32).view(-1, 32, 32, 3, 2, 32)
        return cpu.conv_norm(cpu.grid_attention(qkv, positions, scale, value_bias), neck, after, last=True)

    images = torch.randn(3, 32, 32, 48)
    images[0] *= 1000
    assert torch.equal(encode(images)[1:2], encode(images[1:2]))


def test_empty_inputs_give_empty_outputs():
    x = cpu.quantize(torch.zeros(0, 64), smoothing(64))
    assert isinstance(x, Quantized)
    assert cpu.linear(x, int8_operands(1, 64, 5)[1], None, dtype=torch.float32).shape == (0, 5)
    out, lse = cpu.attention(torch.zeros(1, 2, 0, 8), *torch.zeros(2, 1, 2, 3, 8), 1.0)
    assert (out.shape, lse.shape) == ((1, 2, 0, 8), (1, 2, 0))
