"""The mask decoder's steps.

A prompt has about 7 tokens and an image has 4096. So the projections that segment-anything applies to the
image tokens go, transposed, on the prompt tokens. That halves the work, and leaves nothing to cache.
"""

import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from freesam.kernels.decoder_operands import UNLABELLED, UNPLACED, Affine, Image, Upscaling
from freesam.kernels.operands import Norm

Matmul = Callable[[Tensor, Tensor], Tensor]


def embed(prompts: Tensor, frequencies: Tensor, table: Tensor) -> Tensor:
    """Prompts [B, T, 4] to tokens [B, T, C], by frequencies [2, C / 2] and learned tokens [kinds, C]."""
    x, y, kinds = (2 * prompts[..., 0:1] - 1), (2 * prompts[..., 1:2] - 1), prompts[..., 2:3].long()
    angles = 2 * math.pi * (x * frequencies[0] + y * frequencies[1])
    places = torch.cat([angles.sin(), angles.cos()], -1).where(kinds < UNPLACED, 0)
    return places + table[kinds[..., 0]].where(kinds != UNLABELLED, 0)


def project(
    inputs: Sequence[Tensor],
    layers: Sequence[Affine],
    *,
    add: Tensor | None = None,
    adding: int = 0,
    relu: bool = False,
    residual: Tensor | None = None,
    linear: Callable[[Tensor, Tensor, Tensor], Tensor] = F.linear,
) -> Sequence[Tensor]:
    """`relu(layer(x)) + residual` for each of several inputs [..., K] and layers, all of one shape. The first
    `adding` inputs get `add` added beforehand."""
    results = []
    for index, (x, layer) in enumerate(zip(inputs, layers, strict=True)):
        y = linear(x + add if add is not None and index < adding else x, *layer)
        y = y.relu() if relu else y
        results.append(y if residual is None else y + residual)
    return results


def _by_head(x: Tensor, heads: int) -> Tensor:
    return x.unflatten(2, (heads, -1)).transpose(1, 2)


def attend_among_tokens(q: Tensor, k: Tensor, v: Tensor, prompts: Tensor, heads: int) -> Tensor:
    """Attention over q, k and v [B, T, C]."""
    q, k, v = (_by_head(x, heads) for x in (q, k, v))
    scores = q @ k.mT * q.shape[-1] ** -0.5 + prompts[:, None, None, :, 3]
    return (scores.softmax(-1) @ v).transpose(1, 2).flatten(2)


def _fold(x: Tensor, weight: Tensor, heads: int) -> Tensor:
    """Each head's part of tokens [B, T, I] times its rows of weight [I, C]: [B, heads * T, C]."""
    return (_by_head(x, heads) @ weight.unflatten(0, (heads, -1))).flatten(1, 2)


def attend_to_image(
    q: Tensor, image: Image, key: Affine, value: Affine, heads: int, matmul: Matmul = torch.matmul
) -> Tensor:
    """Attention of queries [B, T, I] over keys `key(tokens + positions)` and values `value(tokens)`."""
    # The keys' bias moves all of a query's scores alike.
    probes = _fold(q * (q.shape[2] // heads) ** -0.5, key.weight, heads)
    mixed = matmul(matmul(probes, (image.tokens + image.positions).mT).softmax(-1), image.tokens)
    values = matmul(mixed.unflatten(1, (heads, -1)), value.weight.unflatten(0, (heads, -1)).mT)
    return values.transpose(1, 2).flatten(2) + value.bias


def attend_to_tokens(
    image: Image,
    k: Tensor,
    v: Tensor,
    prompts: Tensor,
    query: Affine,
    out: Affine,
    norm: Norm,
    heads: int,
    matmul: Matmul = torch.matmul,
) -> Tensor:
    """`norm(tokens + out(attention))` [B, N, C], for queries `query(tokens + positions)`, k, v [B, T, I]."""
    k = k * (k.shape[2] // heads) ** -0.5
    scores = matmul(_fold(k, query.weight, heads), (image.tokens + image.positions).mT)
    scores += _fold(k, query.bias[:, None], heads) + prompts[..., 3].repeat(1, heads)[..., None]
    # Written out: torch's softmax along an inner axis rounds differently depending on the thread split.
    by_head = scores.contiguous().unflatten(1, (heads, -1))
    powers = (by_head - by_head.amax(2, keepdim=True)).exp_()
    weights = powers.div_(sum(powers.split(1, 2))).flatten(1, 2)
    # Each head's weights sum to 1, so each can carry a fraction of the bias.
    image_tokens = matmul(weights.mT, _fold(v, out.weight.T, heads) + out.bias / heads).add_(image.tokens)
    return F.layer_norm(image_tokens, image_tokens.shape[2:], *norm)


def _spread(x: Tensor, layer: Affine, matmul: Matmul) -> Tensor:
    """A transposed convolution of x [..., K] whose four outputs stay together: [..., 4, N]."""
    matrix = layer.weight.permute(2, 3, 1, 0).flatten(0, 2)
    return matmul(x, matrix.T).contiguous().add_(layer.bias.repeat(4)).unflatten(-1, (4, -1))


def upscale(
    image_tokens: Tensor,
    grid: tuple[int, int],
    layers: Upscaling,
    filters: Tensor,
    scores: Tensor,
    floor: float,
    matmul: Matmul = torch.matmul,
) -> Tensor:
    """Logits [B, M, 4 h, 4 w] from image tokens [B, h w, C] and each mask's filter [B, M, C / 8].

    Those of a mask whose score [B, M] is at most `floor` are left undefined.
    """
    (height, width), count = grid, filters.shape[1]
    logits = image_tokens.new_empty((len(image_tokens), count, height, 2, 2, width, 2, 2))
    wanted = (
        range(len(image_tokens))
        if floor == -math.inf
        else (~(scores <= floor).all(1)).nonzero()[:, 0].tolist()
    )
    if wanted:
        some = slice(None) if len(wanted) == len(image_tokens) else wanted
        x = _spread(image_tokens[some], layers.first, matmul)
        if layers.skips:
            middle = layers.skips[1].view(height, 2, width, 2, -1)
            x.view(len(x), height, width, 2, 2, -1).add_(middle.permute(0, 2, 1, 3, 4))
        x = _spread(F.gelu(F.layer_norm(x, x.shape[3:], *layers.norm)), layers.second, matmul)
        if layers.skips:
            fine = layers.skips[0].view(height, 2, 2, width, 2, 2, -1)
            x.view(len(x), height, width, 2, 2, 2, 2, -1).add_(fine.permute(0, 3, 1, 4, 2, 5, 6))
        x = F.gelu(x)
        pixels = matmul(filters[some], x.flatten(1, 3).mT).reshape(-1, count, height, width, 2, 2, 2, 2)
        logits[some] = pixels.permute(0, 1, 2, 4, 6, 3, 5, 7)
    return logits.view(len(image_tokens), count, 4 * height, 4 * width)
