"""`gemm` against matmuls in fp64."""

import contextlib
from functools import partial

import pytest
import torch
from contract_cases import on_each_device, seed, spread  # noqa: F401
from kernel_cases import backend

import freesam.freesam as freesam
from freesam import FreesamError
from freesam.kernels import dispatch

VERSIONS = {0: (torch.float32, 1e-5), 1: (torch.float32, 1e-5), 2: (torch.float16, 2e-3)}


def operands(m, n, k, version, device):
    return (torch.rand(shape, dtype=VERSIONS[version][0], device=device) for shape in ((m, k), (k, n)))


def check(a, b, version):
    dtype, rtol = VERSIONS[version]
    out = freesam.gemm(a, b, version)
    assert out.dtype == dtype
    torch.testing.assert_close(out.double(), a.double() @ b.double(), rtol=rtol, atol=0)


@on_each_device
@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize(
    "shape", [(256, 1024, 512), (1, 1, 1), (131, 67, 45), (0, 3, 4), (3, 0, 4), (3, 4, 0)]
)
def test_gemm(shape, version, device):
    check(*operands(*shape, version, device), version)


@on_each_device
@pytest.mark.parametrize("version", [0, 2])
def test_takes_any_strides(version, device):
    a, b = operands(70, 40, 24, version, device)
    check(spread(a), spread(b), version)
    check(a.T.contiguous().T, b.T.contiguous().T, version)


@pytest.mark.parametrize("version", [0, 2])
def test_the_triton_kernel_serves(version):
    with dispatch.using(backend("cuda")):
        check(*operands(131, 67, 45, version, "cuda" if torch.cuda.is_available() else "cpu"), version)


@contextlib.contextmanager
def narrow_matmuls(device):
    if hasattr(torch.backends.mkldnn, "matmul"):
        settings = (torch.backends.cuda if device == "cuda" else torch.backends.mkldnn).matmul
        choose = partial(setattr, settings, "fp32_precision")
        before, narrow = settings.fp32_precision, "tf32" if device == "cuda" else "bf16"
    else:  # torch 2.8
        choose, before, narrow = torch.set_float32_matmul_precision, "highest", "medium"
    choose(narrow)
    try:
        yield
    finally:
        choose(before)


@on_each_device
@pytest.mark.parametrize("fallback", [False, True])
def test_fp32_stays_full_whatever_the_settings(fallback, device):
    a, b = operands(256, 1024, 512, 0, device)
    with (
        dispatch.using(backend("reference") if fallback else dispatch.backend(a.device)),
        torch.autocast(device),
    ):
        check(a, b, 0)
        with narrow_matmuls(device):
            check(a, b, 0)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("version", 3),
        ("version", -1),
        ("version", "0"),
        ("a", torch.zeros(2, 3).half()),
        ("a", torch.zeros(1, 2, 3)),
        ("a", torch.zeros(2, 3, requires_grad=True)),
        ("b", None),
        ("b", torch.zeros(4, 4)),
        ("b", torch.zeros(3, 4).double()),
        ("b", torch.zeros(3, 4, device="meta")),
    ],
)
def test_a_bad_argument_is_named(name, value):
    with pytest.raises(FreesamError, match=f"^{name} "):
        freesam.gemm(**{"a": torch.zeros(2, 3), "b": torch.zeros(3, 4), "version": 0} | {name: value})
