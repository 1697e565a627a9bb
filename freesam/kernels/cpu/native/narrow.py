"""Float layers with narrow rows in the native library, with the same contracts as the reference.

All but the stem round their operands to 16 bits, as an int8 model can afford. Results are fp32.
"""

from torch import Tensor

from freesam.kernels.cpu.native.library import Library, all_sized, empty, plain, require
from freesam.kernels.operands import Norm, Weight

PATCH = 8
"""The side of the squares of tokens that `norm_attention` works on."""


def _normed(x: Tensor, norm: Norm | None) -> list[Tensor | float | None]:
    weight, bias, eps = norm or (None, None, 0.0)
    require(all_sized(x.shape[-1], weight, bias))
    return [*map(plain, (x, weight, bias)), float(eps)]


def _layer(weight: Weight, bias: Tensor | None, inputs: int) -> list[Tensor | None]:
    require(weight.values.shape[1:] == (inputs,) and all_sized(len(weight.values), bias))
    return [plain(weight.values), plain(bias)]


def linear(
    library: Library,
    x: Tensor,
    norm: Norm | None,
    weight: Weight,
    bias: Tensor | None,
    *,
    residual: Tensor | None = None,
    pooled: bool = False,
) -> Tensor:
    (*tokens, inputs), outputs = x.shape, len(weight.values)
    if pooled:
        require(len(tokens) == 3 and tokens[1] % 2 == tokens[2] % 2 == 0 and residual is None)
        tokens = [tokens[0], tokens[1] // 2, tokens[2] // 2]
    out = empty(*tokens, outputs)
    added = None if residual is None else plain(residual.expand_as(out))
    sizes = x.shape[:-1].numel(), outputs, inputs, x.shape[2] if pooled else 0
    library.run("narrow_linear", *_normed(x, norm), *_layer(weight, bias, inputs), added, out, *sizes)
    return out


def mlp(
    library: Library, x: Tensor, norm: Norm, first: Weight, first_bias: Tensor, second: Weight, bias: Tensor
) -> Tensor:
    width, hidden, out = x.shape[-1], len(first.values), empty(*x.shape)
    require(len(second.values) == width)
    layers = *_layer(first, first_bias, width), *_layer(second, bias, hidden)
    library.run("mlp", *_normed(x, norm), *layers, out, x.shape[:-1].numel(), hidden, width)
    return out


def norm_attention(
    library: Library,
    x: Tensor,
    norm: Norm,
    weight: Weight,
    bias: Tensor,
    heads: int,
    window: int,
    scale: float,
    pooled: bool,
) -> Tensor:
    """For windows that tile a patch, and patches that tile the grid."""
    (batch, height, width, inputs), step = x.shape, 1 + pooled
    size, spare = divmod(len(weight.values), 3 * heads)
    require(window > 0 and spare == height % PATCH == width % PATCH == PATCH % window == window % step == 0)
    out = empty(batch, height // step, width // step, heads * size)
    sizes = batch * height, width, inputs, heads, size, window, step
    library.run("norm_attention", *_normed(x, norm), *_layer(weight, bias, inputs), out, *sizes, float(scale))
    return out


def stem(library: Library, images: Tensor, weight: Tensor, added: Tensor) -> Tensor:
    height, width, channels = added.shape
    require(images.shape[1:] == (3, 4 * height, 4 * width) and weight.shape == (channels, 3, 8, 8))
    out = empty(len(images), *added.shape)
    library.run("stem", *map(plain, (images, weight, added)), out, *out.shape)
    return out
