"""From image tokens to a prompt's logits in one kernel. The upscaled embedding is never stored."""

import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from freesam.kernels.cuda.decoder.split import load_split, split, split_dot, split_tensor
from freesam.kernels.cuda.launch import launch
from freesam.kernels.cuda.numerics import gelu
from freesam.kernels.cuda.tiles import Tile
from freesam.kernels.decoder_operands import Upscaling

_TILE = Tile(64, 0, 32, 4, 2)
_SKIPS_TILE = _TILE._replace(registers=168)  # as without skips: three programs fit a processor
_NARROWEST = 16  # for the tensor cores


@triton.jit(do_not_specialize=["M"], do_not_specialize_on_alignment=["scores"])
def upscale_kernel(
    image_tokens: tl.tensor,
    first: tl.tensor,
    first_bias: tl.tensor,
    norm_weight: tl.tensor,
    norm_bias: tl.tensor,
    eps: float,
    second: tl.tensor,
    second_bias: tl.tensor,
    fine_skip: tl.tensor | None,
    middle_skip: tl.tensor | None,
    filters: tl.tensor,
    scores: tl.tensor,
    floor: float,
    out: tl.tensor,
    M: int,
    H: tl.constexpr,
    W: tl.constexpr,
    C: tl.constexpr,
    MIDDLE: tl.constexpr,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """A program takes one quarter of each of its image tokens, which becomes 2 x 2 pixels."""
    quarter, prompt = tl.program_id(0), tl.program_id(2).to(tl.int64)
    failed = 0
    for mask in range(M):
        failed += (tl.load(scores + prompt * M + mask) <= floor).to(tl.int32)
    if failed == M:
        return
    token = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[:, None]
    channels, middle = tl.arange(0, STEP), tl.arange(0, MIDDLE)
    image_tokens += (prompt * H * W + tl.minimum(token, H * W - 1)) * C + channels[None, :]
    first += (quarter * MIDDLE + middle[None, :]) * C + channels[:, None]
    x = tl.zeros((BLOCK, MIDDLE), tl.float32)
    for start in range(0, C, STEP):
        x = split_dot(split(tl.load(image_tokens + start)), load_split(first + start, 4 * MIDDLE * C), x)
    columns, real = middle[None, :], middle[None, :] < C // 4
    x += tl.load(first_bias + columns, real, 0.0)
    if middle_skip is not None:
        place = (token // W * 2 + quarter // 2) * 2 * W + token % W * 2 + quarter % 2
        x += tl.load(middle_skip + place * (C // 4) + columns, real & (token < H * W), 0.0)
    x = tl.where(real, x - tl.sum(x, 1, keep_dims=True) / (C // 4), 0.0)
    x *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / (C // 4) + eps)
    x = gelu(x * tl.load(norm_weight + columns, real, 0.0) + tl.load(norm_bias + columns, real, 0.0), True)
    last = tl.arange(0, C // 2)[None, :]  # four pixels of C / 8 channels
    right = load_split(second + last * MIDDLE + middle[:, None], C // 2 * MIDDLE)
    y = split_dot(split(x), right, tl.zeros((BLOCK, C // 2), tl.float32))
    y += tl.load(second_bias + last % (C // 8))
    top, left = token // W * 4 + quarter // 2 * 2, token % W * 4 + quarter % 2 * 2
    if fine_skip is not None:  # two pixels side by side are C / 4 adjacent values
        starts = ((top + last // (C // 4)) * 4 * W + left) * (C // 8)
        y += tl.load(fine_skip + starts + last % (C // 4), token < H * W, 0.0)
    y = gelu(y, True)
    pixel = tl.arange(0, 4)[None, :]
    row, column = top + pixel // 2, left + pixel % 2
    for mask in range(M):
        index = prompt * M + mask
        if not tl.load(scores + index) <= floor:
            terms = y * tl.load(filters + index * (C // 8) + last % (C // 8))
            logits = tl.sum(tl.reshape(terms, (BLOCK, 4, C // 8)), 2)
            tl.store(out + (index * 4 * H + row) * 4 * W + column, logits, token < H * W)


def matrices_of(layers: Upscaling) -> tuple[Tensor, Tensor]:
    """The convolutions' weights as [2, 2, 2, N, K]: each part's matrix for each output pixel."""
    first, second = (layer.weight.permute(2, 3, 1, 0) for layer in (layers.first, layers.second))
    if (missing := _NARROWEST - first.shape[2]) > 0:
        first, second = F.pad(first, (0, 0, 0, missing)), F.pad(second, (0, missing))
    return split_tensor(first), split_tensor(second)


def upscale(
    image_tokens: Tensor,
    grid: tuple[int, int],
    layers: Upscaling,
    filters: Tensor,
    scores: Tensor,
    floor: float,
) -> Tensor:
    (batch, n, width), count = image_tokens.shape, filters.shape[1]
    first, second = matrices_of(layers)
    out = image_tokens.new_empty((batch, count, 4 * grid[0], 4 * grid[1]))
    launch(
        upscale_kernel,
        (4, triton.cdiv(n, _TILE.m), batch),
        _SKIPS_TILE if layers.skips else _TILE,
        *(image_tokens, first, layers.first.bias, *layers.norm),
        *(second, layers.second.bias, *(layers.skips or (None, None))),
        *(filters, scores.contiguous(), floor, out, count),
        H=grid[0],
        W=grid[1],
        C=width,
        MIDDLE=first.shape[3],
        BLOCK=_TILE.m,
        STEP=_TILE.k,
    )
    return out
