"""Standalone flash attention and GEMM: Triton on CUDA, torch's kernels on the CPU.

All take tensors of any strides, are for inference only, and raise `FreesamError` for a bad argument.
"""

from numbers import Real
from typing import Literal, overload

import torch
from torch import Tensor

from freesam.errors import FreesamError
from freesam.kernels import checks, dispatch, ops
from freesam.kernels.plans import Planned

__all__ = ["flash_attn", "flash_attn_rel", "gemm"]

_LAYOUTS = {"BHND": "[B, heads, tokens, D]", "BNHD": "[B, tokens, heads, D]"}
_GEMM_DTYPES = {0: torch.float32, 1: torch.float32, 2: torch.float16}


def _finite(softmax_scale: float) -> float:
    if not isinstance(softmax_scale, (float, Real)) or not abs(softmax_scale) < float("inf"):
        raise FreesamError(f"softmax_scale must be a finite number, not {softmax_scale!r}")
    return float(softmax_scale)


def _scale(softmax_scale: float, q: Tensor) -> float:
    return softmax_scale if softmax_scale != 0 else max(q.shape[3], 1) ** -0.5


def _attend_rel(q: Tensor, k: Tensor, v: Tensor, by_row: Tensor, by_column: Tensor, scale: float) -> Tensor:
    checks.tensors(Q=q, K=k, V=v, rel_pos_h=by_row, rel_pos_w=by_column)
    checks.axes("Q", q, _LAYOUTS["BHND"], 4)
    return ops.flash_attn_rel(q, k, v, by_row, by_column, _scale(scale, q))


def _attend(
    q: Tensor, k: Tensor, v: Tensor, scale: float, causal: bool, layout: str, return_lse: bool
) -> Tensor | tuple[Tensor, Tensor]:
    checks.tensors(Q=q, K=k, V=v)
    for name, x in ("Q", q), ("K", k), ("V", v):
        checks.axes(name, x, _LAYOUTS[layout], 4)
    if layout == "BNHD":
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    out, lse = ops.flash_attn(q, k, v, _scale(scale, q), causal)
    if layout == "BNHD":
        out = out.transpose(1, 2)
    return (out, lse) if return_lse else out


_planned, _planned_rel = Planned(_attend, dispatch.backend), Planned(_attend_rel, dispatch.backend)


def flash_attn_rel(
    Q: Tensor, K: Tensor, V: Tensor, rel_pos_h: Tensor, rel_pos_w: Tensor, softmax_scale: float = 0.0
) -> Tensor:
    """Attention over a grid of Sh x Sw = T keys, with SAM's decomposed relative-position bias.

    `score[i, j] = scale * q[i] . k[j] + rel_pos_h[i, j // Sw] + rel_pos_w[i, j % Sw]`

    Q, K, V: [B, heads, T, D] in fp32, fp16 or bf16. The result has Q's shape and dtype.
    rel_pos_h, rel_pos_w: [B, heads, T, Sh] and [B, heads, T, Sw], in Q's dtype.
    softmax_scale: 0 means 1 / sqrt(D).
    """
    return _planned_rel((Q, K, V, rel_pos_h, rel_pos_w), _finite(softmax_scale))[0]


@overload
def flash_attn(
    Q: Tensor,
    K: Tensor,
    V: Tensor,
    softmax_scale: float = ...,
    *,
    causal: bool = ...,
    layout: str = ...,
    return_lse: Literal[False] = ...,
) -> Tensor: ...
@overload
def flash_attn(
    Q: Tensor,
    K: Tensor,
    V: Tensor,
    softmax_scale: float = ...,
    *,
    causal: bool = ...,
    layout: str = ...,
    return_lse: Literal[True],
) -> tuple[Tensor, Tensor]: ...
@overload
def flash_attn(
    Q: Tensor,
    K: Tensor,
    V: Tensor,
    softmax_scale: float = ...,
    *,
    causal: bool = ...,
    layout: str = ...,
    return_lse: bool,
) -> Tensor | tuple[Tensor, Tensor]: ...
def flash_attn(
    Q: Tensor,
    K: Tensor,
    V: Tensor,
    softmax_scale: float = 0.0,
    *,
    causal: bool = False,
    layout: str = "BHND",
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`softmax(scale * Q @ K.mT) @ V`, without storing the scores.

    Q: [B, heads, N, D] in fp32, fp16 or bf16. The result has its shape and dtype.
    K, V: [B, heads, T, D].
    softmax_scale: 0 means 1 / sqrt(D).
    causal: query i sees keys 0 to i, as with torch's `is_causal`.
    layout: "BNHD" takes and gives [B, tokens, heads, D], without a copy.
    return_lse: also give the scores' natural log-sum-exp, fp32 [B, heads, N] in either layout.
    """
    if not isinstance(layout, str) or layout not in _LAYOUTS:
        raise FreesamError(f"layout must be 'BHND' or 'BNHD', not {layout!r}")
    results = _planned((Q, K, V), _finite(softmax_scale), bool(causal), layout, bool(return_lse))
    return (results[0], results[1]) if return_lse else results[0]


def gemm(a: Tensor, b: Tensor, version: int) -> Tensor:
    """a [M, K] @ b [K, N], in their dtype.

    version: 0 and 1 take fp32 and compute in full fp32, whatever torch's TF32 and autocast settings.
    2 takes fp16, multiplies on the tensor cores and accumulates in fp32.
    """
    checks.tensors(a=a, b=b)
    if isinstance(version, bool) or version not in (0, 1, 2):
        raise FreesamError(f"version must be 0 or 1 (fp32) or 2 (fp16), not {version!r}")
    wanted = _GEMM_DTYPES[version]
    for name, x in ("a", a), ("b", b):
        if x.dtype != wanted:
            raise FreesamError(f"{name} must have the dtype {wanted} for version {version}, not {x.dtype}")
    return ops.gemm(a, b)
