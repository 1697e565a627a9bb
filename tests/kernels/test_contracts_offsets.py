"""Tensors with elements more than 2**31 from their start. Each test needs up to 11 GB on the GPU."""

import pytest
import torch
from contract_cases import assert_attention, exact_matmul, int8, math_attention, seed  # noqa: F401

import freesam.freesam as freesam
from freesam.int8_ops import igemmlt

pytestmark = pytest.mark.gpu

HALF = {"dtype": torch.float16, "device": "cuda"}
LONG = 2**21 + 384  # rows of 1024


@pytest.fixture(autouse=True)
def room():
    if torch.cuda.get_device_properties().total_memory < 12e9:
        pytest.skip("needs 12 GB on the GPU")
    yield
    torch.cuda.empty_cache()


def ends(x):
    """The first rows, and those on both sides of the limit."""
    return torch.cat([x[:2], x[-600:]])


@pytest.mark.parametrize("with_bias", [False, True])
def test_attention_on_many_images(with_bias):
    x = torch.randn(2**16 + 8, 2, 256, 64, **HALF)  # also more images than a grid's second axis holds
    biases = [x[..., :16], x[..., 16:32]] if with_bias else []
    out = (freesam.flash_attn_rel if with_bias else freesam.flash_attn)(x, x, x, *biases, 0.02)
    want, _ = math_attention(*[ends(x)] * 3, 0.02, [ends(bias) for bias in biases])
    assert_attention(ends(out), want, torch.float16)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_attention_on_tokens_far_apart(dtype):
    x = torch.empty(1, 1, 520, 2**22, dtype=dtype, device="cuda")[..., :192].normal_()
    q, k, v = x.split(64, 3)
    assert_attention(freesam.flash_attn(q, k, v), math_attention(q, k, v, 1 / 8)[0], dtype)


@pytest.mark.parametrize(
    ("m", "n", "k"), [(LONG, 16, 1024), (LONG, 1024, 16), (16, LONG, 1024), (4, 2**26, 48)]
)
def test_gemm(m, n, k):
    a, b = torch.rand(m, k, **HALF), torch.rand(k, n, **HALF)
    got = ends(ends(freesam.gemm(a, b, 2)).T).T
    torch.testing.assert_close(got.double(), ends(a).double() @ ends(b.T).T.double(), rtol=2e-3, atol=0)


@pytest.mark.parametrize(("m", "n", "k"), [(LONG, 16, 1024), (LONG, 1024, 16), (16, LONG, 1024)])
def test_igemmlt(m, n, k):
    a, b = int8(m, k, device="cuda"), int8(n, k, device="cuda")
    assert torch.equal(ends(ends(igemmlt(a, b)[0]).T).T, exact_matmul(ends(a), ends(b)))
