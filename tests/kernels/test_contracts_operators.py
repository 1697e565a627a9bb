"""The facades as torch operators: checked, compiled, exported and captured."""

import subprocess
import sys

import pytest
import torch
from contract_cases import exact_matmul, int8, on_each_device, rel_inputs, seed, spread  # noqa: F401
from places import ROOT
from torch import nn
from torch.autograd import forward_ad

import freesam.freesam as freesam
from freesam import FreesamError, int8_ops
from freesam.kernels import ops


def arguments(device):
    """Shapes that other tests compile kernels for too."""
    q, k, v, by_row, by_column = rel_inputs(3, 2, (14, 14), 64, torch.float16, device)
    a, b = torch.rand(131, 45, device=device), torch.rand(45, 67, device=device)
    return q, k, v, by_row, by_column, a, b, torch.tensor([3, 0], device=device)


class Everything(nn.Module):
    def forward(self, q, k, v, by_row, by_column, a, b, idx):
        left, _, row_stats, *_ = int8_ops.double_quant(a)
        _, right, _, col_stats, _ = int8_ops.double_quant(b)
        right, state = int8_ops.transform(right, transpose=True)
        out, lse = freesam.flash_attn(
            *(x.transpose(1, 2).contiguous() for x in (q, k, v)), layout="BNHD", return_lse=True
        )
        return (
            out.view(len(q), -1),
            lse,
            freesam.flash_attn_rel(q, k, v, by_row, by_column),
            freesam.gemm(a, b, 0),
            int8_ops.mm_dequant(*int8_ops.igemmlt(left, right), row_stats, col_stats, bias=b[0]),
            int8_ops.extract_outliers(right, state, idx),
        )


def assert_same(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0)


@on_each_device
@pytest.mark.parametrize("name", ops.__all__)
def test_opcheck(name, device):
    q, k, v, by_row, by_column, a, b, idx = arguments(device)
    by_token = q.transpose(1, 2).contiguous().transpose(1, 2)
    left, right = int8(131, 45, device=device), int8(67, 45, device=device)
    sums = exact_matmul(left, right)
    cases = {
        "flash_attn": [
            (q, k, v, 0.1, False),
            (by_token, k, v, 0.1, False),
            (q.mT.contiguous().mT, k, v, 0.1, False),
        ],
        "flash_attn_rel": [(by_token, k, v, by_row, by_column, 0.1)],
        "gemm": [(a.T.contiguous().T, b)],
        "double_quant": [(a.T, 0.5)],
        "igemmlt": [(left[None], right)],
        "mm_dequant": [(sums.T, b[0], a[:, 0], None, torch.bfloat16)],
        "extract_outliers": [(left.T, idx)],
    }
    operator = getattr(torch.ops.freesam, name).default
    for case in cases[name]:
        assert set(torch.library.opcheck(operator, case).values()) == {"SUCCESS"}


@on_each_device
@pytest.mark.parametrize("dynamic", [False, True])
def test_compile(dynamic, device):
    torch.compiler.reset()
    compiled = torch.compile(Everything(), backend="aot_eager", fullgraph=True, dynamic=dynamic)
    inputs = arguments(device)
    assert_same(compiled(*inputs), Everything()(*inputs))


@on_each_device
def test_export(device):
    program = torch.export.export(Everything(), arguments(device))
    assert {getattr(ops, name) for name in ops.__all__} <= {node.target for node in program.graph.nodes}
    inputs = arguments(device)
    assert_same(program.module()(*inputs), Everything()(*inputs))


def test_export_with_a_free_batch_and_length():
    class Attention(nn.Module):
        def forward(self, x):
            return freesam.flash_attn(x, x, x, causal=True, layout="BNHD")

    free = {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}
    program = torch.export.export(Attention(), (torch.randn(2, 9, 3, 16),), dynamic_shapes=(free,))
    x = torch.randn(5, 21, 3, 16)
    assert_same(program.module()(x), Attention()(x))


@pytest.mark.gpu
def test_cuda_graph():
    inputs, later = arguments("cuda"), arguments("cuda")
    want = Everything()(*later)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = Everything()(*inputs)
    for captured, new in zip(inputs, later, strict=True):
        captured.copy_(new)
    graph.replay()
    assert_same(outputs, want)


def test_an_operator_refuses_derivatives():
    x = torch.randn(1, 2, 5, 8)
    learnt = x.clone().requires_grad_()
    with pytest.raises(FreesamError, match=r"^v needs a gradient"):
        torch.ops.freesam.flash_attn(x, x, learnt, 1.0, False)
    with pytest.raises(FreesamError, match=r"^K needs a gradient"):
        torch.compile(freesam.flash_attn, backend="aot_eager")(x, learnt, x)
    with forward_ad.dual_level(), pytest.raises(FreesamError, match=r"^q has a tangent"):
        freesam.flash_attn(forward_ad.make_dual(x, x), x, x)
    for mode in torch.no_grad, torch.inference_mode:
        with mode():
            assert_same(freesam.flash_attn(x, x, learnt), freesam.flash_attn(x, x, x))


def test_the_cpu_needs_no_triton():
    program = (
        "import sys, torch, freesam.int8_ops, freesam.freesam as f; x = torch.ones(1, 1, 4, 8);"
        "f.flash_attn(x, x, x); print('triton' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True).strip() == "False"
