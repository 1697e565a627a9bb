"""Each build's fp32 matmul."""

import torch
from hypothesis import given
from hypothesis import strategies as st
from native_builds import build  # noqa: F401

from freesam.kernels.cpu.native.floats import matmul


@given(
    st.integers(1, 110), st.integers(1, 70), st.integers(1, 9) | st.just(530), st.booleans(), st.booleans()
)
def test_any_shape_and_layout(build, m, n, k, turn_a, turn_b):  # noqa: F811
    torch.manual_seed(m)
    a = torch.randn(2, k, m).mT if turn_a else torch.randn(2, m, k)
    b = torch.randn(n, k).T if turn_b else torch.randn(1, k, n)
    torch.testing.assert_close(matmul(build, a, b), (a.double() @ b.double()).float(), rtol=0, atol=1e-4)
