"""`flash_attn_rel` and `flash_attn` against attention written out."""

import pytest
import torch
from contract_cases import (
    assert_attention,
    math_attention,
    on_each_device,
    rel_inputs,
    seed,  # noqa: F401
    spread,
)
from kernel_cases import backend

import freesam.freesam as freesam
from freesam import FreesamError
from freesam.kernels import dispatch

FP32, FP16, BF16 = torch.float32, torch.float16, torch.bfloat16


@on_each_device
def test_rel_in_fp32_rounds_as_classic_attention_does(device):
    q, k, v, *biases = rel_inputs(25 if device == "cuda" else 2, 16, (14, 14), 64, FP32, device)
    out = freesam.flash_attn_rel(q, k, v, *biases, 8)
    assert torch.allclose(out, math_attention(q, k, v, 8, biases)[0], atol=1e-4)


@on_each_device
@pytest.mark.parametrize(
    ("grid", "size", "dtype"),
    [
        ((14, 14), 64, FP16),
        ((14, 14), 80, FP16),
        ((14, 14), 80, BF16),
        ((14, 14), 80, FP32),
        ((64, 64), 64, BF16),
        ((64, 64), 80, FP16),
        ((5, 23), 8, FP16),
        ((23, 5), 256, FP16),
        ((3, 70), 256, FP32),
        ((1, 1), 40, FP32),
    ],
)
def test_rel(grid, size, dtype, device):
    q, k, v, *biases = rel_inputs(1 if grid == (64, 64) else 3, 2, grid, size, dtype, device)
    out = freesam.flash_attn_rel(Q=q, K=k, V=v, rel_pos_h=biases[0], rel_pos_w=biases[1], softmax_scale=0.0)
    assert_attention(out, math_attention(q, k, v, size**-0.5, biases)[0], dtype)


@on_each_device
def test_rel_takes_any_strides(device):
    q, k, v, by_row, by_column = rel_inputs(2, 3, (6, 9), 64, FP16, device)
    k = k[:1].expand_as(q)
    out = freesam.flash_attn_rel(spread(q), k, v.mT.contiguous().mT, spread(by_row), spread(by_column))
    assert_attention(out, math_attention(q, k, v, 1 / 8, (by_row, by_column))[0], FP16)


@pytest.mark.gpu
def test_rel_stores_no_scores():
    inputs = rel_inputs(1, 2, (64, 64), 80, FP16, "cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    freesam.flash_attn_rel(*inputs)
    assert torch.cuda.max_memory_allocated() - before < 4096 * 4096


def check_scan_point(heads, length, size, causal, device):
    q, k, v = (torch.randn(1, length, heads, size, dtype=FP16, device=device) for _ in range(3))
    out = freesam.flash_attn(q, k, v, causal=causal, layout="BNHD")
    assert out.shape == q.shape
    assert out.is_contiguous()
    for part in zip(*(x.transpose(1, 2).split(4, 1) for x in (out, q, k, v)), strict=True):
        assert_attention(part[0], math_attention(*part[1:], size**-0.5, causal=causal)[0], FP16)


@pytest.mark.gpu
@pytest.mark.parametrize("causal", [False, True])
def test_scan_over_length(causal):
    for length in range(512, 5633, 512):
        check_scan_point(24, length, 64, causal, "cuda")


@on_each_device
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("size", range(48, 257, 16))
def test_scan_over_head_size(size, causal, device):
    check_scan_point(*((24, 4096) if device == "cuda" else (2, 200)), size, causal, device)


@on_each_device
@pytest.mark.parametrize(
    ("queries", "keys", "causal", "dtype"),
    [(4096, 77, False, FP16), (77, 300, True, FP16), (300, 77, True, BF16), (1, 130, False, FP32)],
)
def test_other_lengths_and_the_log_sum_exp(queries, keys, causal, dtype, device):
    q, k, v = (torch.randn(2, n, 3, 64, dtype=dtype, device=device) for n in (queries, keys, keys))
    out, lse = freesam.flash_attn(q, k, v, 0.2, causal=causal, layout="BNHD", return_lse=True)
    want, want_lse = math_attention(*(x.transpose(1, 2) for x in (q, k, v)), 0.2, causal=causal)
    assert_attention(out.transpose(1, 2), want, dtype)
    torch.testing.assert_close(lse, want_lse, atol=1e-4, rtol=1e-4)


@on_each_device
@pytest.mark.parametrize("causal", [False, True])
def test_a_negative_scale(causal, device):
    q, k, v = torch.randn(3, 1, 2, 256, 64, dtype=FP16, device=device)
    out = freesam.flash_attn(q, k, v, -0.1, causal=causal)
    assert_attention(out, math_attention(q, k, v, -0.1, causal=causal)[0], FP16)


@on_each_device
def test_takes_any_strides(device):
    q, k, v = torch.randn(2, 50, 3, 4, 64, dtype=FP16, device=device).permute(2, 0, 3, 1, 4)
    assert_attention(freesam.flash_attn(q, k, v), math_attention(q, k, v, 1 / 8)[0], FP16)
    k = k[:, :1].expand_as(q)
    out = freesam.flash_attn(spread(q), k, v.mT.contiguous().mT)
    assert_attention(out, math_attention(q, k, v, 1 / 8)[0], FP16)


@on_each_device
def test_empty_inputs(device):
    some, none = (torch.randn(2, 3, n, 16, device=device) for n in (5, 0))
    assert freesam.flash_attn(none, some, some).shape == none.shape
    assert freesam.flash_attn_rel(*rel_inputs(0, 2, (2, 3), 16, FP32, device)).shape == (0, 2, 6, 16)
    out, lse = freesam.flash_attn(some, none, none, return_lse=True)
    assert torch.equal(out, torch.zeros_like(some))
    assert (lse == -torch.inf).all()


@pytest.mark.parametrize("kernels", ["reference", "cuda"])
def test_the_other_backends_serve_too(kernels):
    """Without a GPU, Triton's kernels run in its interpreter."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    q, k, v, *biases = rel_inputs(1, 2, (5, 23), 8, FP16, device)
    with dispatch.using(backend("reference" if kernels == "reference" else "cuda")):
        with_bias, causal = freesam.flash_attn_rel(q, k, v, *biases), freesam.flash_attn(q, k, v, causal=True)
    assert_attention(with_bias, math_attention(q, k, v, 8**-0.5, biases)[0], FP16)
    assert_attention(causal, math_attention(q, k, v, 8**-0.5, causal=True)[0], FP16)


def zeros(*shape, **options):
    return torch.zeros(shape or (1, 2, 6, 8), **options)


BAD_IN_BOTH = [
    ("Q", [1.0]),
    ("Q", zeros(2, 6, 8)),
    ("Q", zeros(dtype=torch.float64)),
    ("Q", zeros(1, 2, 6, 264)),
    ("Q", zeros(requires_grad=True)),
    ("K", zeros(dtype=FP16)),
    ("K", zeros(device="meta")),
    ("K", zeros(1, 3, 6, 8)),
    ("K", zeros(1, 2, 6, 16)),
    ("K", zeros().to_sparse()),
    ("V", zeros(1, 2, 5, 8)),
    ("V", zeros(2, 2, 6, 8)),
    ("V", zeros(requires_grad=True)),
    ("softmax_scale", float("nan")),
    ("softmax_scale", "8"),
]


@pytest.mark.parametrize(("name", "value"), [*BAD_IN_BOTH, ("layout", "NBHD")])
def test_a_bad_argument_is_named(name, value):
    with pytest.raises(FreesamError, match=f"^{name} "):
        freesam.flash_attn(**dict.fromkeys("QKV", zeros()) | {name: value})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *BAD_IN_BOTH,
        ("rel_pos_h", zeros(1, 2, 6, 4)),
        ("rel_pos_h", zeros(1, 2, 6, 2, dtype=FP16)),
        ("rel_pos_w", zeros(1, 2, 5, 3)),
        ("rel_pos_w", zeros(1, 2, 6, 1, 3)),
        ("rel_pos_w", zeros(1, 2, 6, 3, device="meta")),
        ("rel_pos_w", zeros(1, 2, 6, 3, requires_grad=True)),
    ],
)
def test_a_bad_argument_of_rel_is_named(name, value):
    good = dict.fromkeys("QKV", zeros()) | {"rel_pos_h": zeros(1, 2, 6, 2), "rel_pos_w": zeros(1, 2, 6, 3)}
    with pytest.raises(FreesamError, match=f"^{name} "):
        freesam.flash_attn_rel(**good | {name: value})
