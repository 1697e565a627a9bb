"""The operator for `a @ b` in fp32 or fp16, with fp32 accumulation."""

import torch
from torch import Tensor

from freesam.kernels import checks, dispatch
from freesam.kernels.operands import Weight
from freesam.kernels.ops.library import define


def _check(a: Tensor, b: Tensor) -> None:
    checks.axes("a", a, "[M, K]", 2)
    checks.axes("b", b, "[K, N]", 2)
    checks.dtype("a", a, (torch.float32, torch.float16))
    checks.same("dtype", "b", b.dtype, "a", a.dtype)
    checks.same("device", "b", b.device, "a", a.device)
    checks.same("inner size", "b", b.shape[0], "a", a.shape[1])


def _torch_may_narrow(device: torch.device) -> bool:
    """Whether the user has let torch multiply fp32 as TF32 or bf16 on this device."""
    if device.type not in ("cpu", "cuda"):
        return False
    if not hasattr(torch.backends.mkldnn, "matmul"):  # torch 2.8 has one setting for all devices
        return torch.get_float32_matmul_precision() != "highest"
    library = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    return library.matmul.fp32_precision in ("tf32", "bf16")


def _gemm(a: Tensor, b: Tensor) -> Tensor:
    _check(a, b)
    if not a.numel() or not b.numel():
        return a.new_zeros(a.shape[0], b.shape[1])
    if (
        a.dtype == torch.float32
        and not dispatch.backend(a.device).uses_triton
        and _torch_may_narrow(a.device)
    ):
        # The setting is global, so we must not change it. It does not affect fp64.
        return (a.double() @ b.double()).float()
    return dispatch.backend(a.device).linear(a, Weight(b.T), None, dtype=a.dtype)


def _fake_gemm(a: Tensor, b: Tensor) -> Tensor:
    _check(a, b)
    return a.new_empty(a.shape[0], b.shape[1])


gemm = define("gemm(Tensor a, Tensor b) -> Tensor", _gemm, _fake_gemm)
