"""The mask decoder's kernels at SAM's shapes."""

from collections.abc import Callable
from functools import partial

import torch

from freesam.kernels.cuda import Portable
from freesam.kernels.decoder_operands import Affine, Image, Upscaling
from freesam.kernels.operands import Norm


def decoder_workloads(
    kernels: Portable, device: str, batch: int = 128, tokens: int = 8
) -> dict[str, Callable[[], object]]:
    def randn(*shape: int) -> torch.Tensor:
        return torch.randn(shape, device=device)

    def layer(n: int, k: int) -> Affine:
        return Affine(randn(n, k) / k**0.5, randn(n))

    def norm(k: int) -> Norm:
        return Norm(randn(k), randn(k), 1e-6)

    prompts = torch.zeros(batch, tokens, 4, device=device)
    wide, narrow = randn(batch, tokens, 256), randn(batch, tokens, 128)
    image, inward = Image(randn(batch, 4096, 256), randn(4096, 256)), layer(128, 256)
    layers = Upscaling(
        Affine(randn(256, 64, 2, 2), randn(64)), norm(64), Affine(randn(64, 32, 2, 2), randn(32))
    )
    skipping = layers._replace(skips=(randn(1, 256, 256, 32), randn(1, 128, 128, 64)))
    masks = randn(batch, 3, 32), randn(batch, 3), -9.0
    return {
        "prompt tokens": partial(kernels.embed, prompts, randn(2, 128), randn(10, 256)),
        "token projection": partial(kernels.project, [wide] * 3, [layer(256, 256)] * 3),
        "mask patches": partial(kernels.project, [randn(batch, 128, 128, 4)], [layer(4, 4)]),
        "among tokens": partial(kernels.attend_among_tokens, wide, wide, wide, prompts, 8),
        "tokens to image": partial(kernels.attend_to_image, narrow, image, inward, inward, 8),
        "image to tokens": partial(
            kernels.attend_to_tokens, image, narrow, narrow, prompts, inward, layer(256, 128), norm(256), 8
        ),
        "upscaling": partial(kernels.upscale, image.tokens, (64, 64), layers, *masks),
        "upscaling with skips": partial(kernels.upscale, image.tokens, (64, 64), skipping, *masks),
    }
