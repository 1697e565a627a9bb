"""The calls of the kernels that video adds, for one object with a full memory."""

from functools import partial

import torch
from torch import Tensor
from workloads import Call

from freesam.kernels.cuda import Portable
from freesam.kernels.memory_operands import GROUP, Bank, Tokens
from freesam.kernels.operands import Norm, Weight

SIDE, FRAMES, POINTERS, ROOM = 64, 7, 16, 28_800


def memory_workloads(kernels: Portable, model: str, device: str) -> dict[str, tuple[str, Call]]:
    """As `workloads`. Every size of SAM 2 has the same memory."""

    def randn(*shape: int, dtype: torch.dtype = torch.float32, scale: float = 1.0) -> Tensor:
        return (scale * torch.randn(shape, device=device)).to(dtype)

    def half(*shape: int) -> Tensor:
        return randn(*shape, dtype=torch.float16, scale=0.1)

    def norm(width: int) -> Norm:
        return Norm(randn(width), randn(width), 1e-6)

    def tokens(count: int, dtype: torch.dtype) -> Tokens:
        if dtype != torch.int8:
            return Tokens(randn(1, count, 256, dtype=dtype))
        return Tokens(randn(1, count, 256, dtype=dtype, scale=25), randn(1, count // GROUP) * 0 + 1 / 25)

    ends = torch.tensor(
        [[FRAMES * SIDE**2, FRAMES * SIDE**2 + 4 * POINTERS]], dtype=torch.int32, device=device
    )
    bank = Bank(ends, randn(SIDE**2, 64), randn(1, FRAMES + POINTERS, 64))
    calls: dict[str, tuple[str, Call]] = {}
    for bits, dtype in ((8, torch.int8), (16, torch.float16), (32, torch.float32)):
        floats = torch.float16 if bits == 8 else dtype
        x, memories, q = (
            randn(1, SIDE**2, 256, dtype=floats),
            randn(1, ROOM, 64, dtype=floats),
            tokens(SIDE**2, dtype),
        )
        attend, project = kernels.memory_attention, partial(kernels.rotary_linear, rounded=bits == 8)
        calls |= {
            f"keys {bits}": (
                "",
                partial(project, memories, randn(4, 256, 64, dtype=floats), randn(4, 256), SIDE, bank),
            ),
            f"q and k {bits}": (
                "",
                partial(project, x, randn(2, 256, 256, dtype=floats), randn(2, 256), SIDE),
            ),
            f"self-attention {bits}": (
                f"memory_self_{bits}",
                partial(attend, q, tokens(SIDE**2, dtype), x, None, x),
            ),
            f"cross-attention {bits}": (
                f"memory_cross_{bits}",
                partial(attend, q, tokens(ROOM, dtype), memories, bank),
            ),
        }
    rows, logits, (q16, kv) = (
        half(SIDE**2, 256),
        randn(1, 256, 256),
        (half(1, 1, n, 256) for n in (SIDE**2, 28_736)),
    )
    mlp = Weight(half(2048, 256)), randn(2048), Weight(half(256, 2048)), randn(256)
    others: dict[str, Call] = {
        "flash attention, split": partial(kernels.attention, q16, kv, kv, 1 / 16),
        "MLP": partial(kernels.mlp, rows, norm(256), *mlp, relu=True),
        "mask stem": partial(kernels.mask_stem, logits, 1024, half(4, 3, 3, 1), randn(4), norm(4)),
        "depthwise": partial(kernels.depthwise, half(1, SIDE, SIDE, 256), randn(7, 7, 256), randn(256)),
        "holes": partial(kernels.small_regions, logits > 0, 8),
    }
    for side, width in ((512, 4), (256, 16), (128, 64)):
        operands = half(1, side, side, width), half(4 * width, 3, 3, width), norm(4 * width)
        others[f"halving {side}"] = partial(
            kernels.conv_norm, *operands, bias=randn(4 * width), stride=2, gelu=True
        )
    return calls | {label: ("", call) for label, call in others.items()}
