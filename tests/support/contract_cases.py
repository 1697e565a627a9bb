"""Shared by the tests of the two kernel facades, which run on the CPU and, if there is one, on the GPU."""

import pytest
import torch

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
on_each_device = pytest.mark.parametrize("device", DEVICES)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def int8(*shape, device):
    return torch.randint(-128, 128, shape, dtype=torch.int8, device=device)


def exact_matmul(a, b):
    return (a.double() @ b.double().T).int()


def spread(x):
    """The same values with no unit stride, and an address that is not aligned."""
    return x.new_zeros(*x.shape[:-1], 2 * x.shape[-1] + 1)[..., 1::2].copy_(x)


def math_attention(q, k, v, scale, biases=None, causal=False):
    """Classic attention in fp32: the output and the log-sum-exp."""
    scores = (q.float() * scale) @ k.float().mT
    if biases:
        by_row, by_column = biases
        grid = scores.unflatten(3, (by_row.shape[3], by_column.shape[3]))
        scores = (grid + by_row[..., :, None] + by_column[..., None, :]).flatten(3)
    if causal:
        scores.masked_fill_(torch.ones_like(scores[0, 0], dtype=torch.bool).triu(1), -torch.inf)
    return scores.softmax(3) @ v.float(), scores.logsumexp(3)


def rel_inputs(batch, heads, grid, size, dtype, device):
    tokens = grid[0] * grid[1]
    qkv = [torch.randn(batch, heads, tokens, size, dtype=dtype, device=device) for _ in range(3)]
    return *qkv, *(torch.rand(batch, heads, tokens, side, dtype=dtype, device=device) for side in grid)


def assert_attention(got, want, dtype):
    tolerance = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}[dtype]
    assert got.dtype == dtype
    torch.testing.assert_close(got.float(), want, atol=tolerance, rtol=tolerance)
