"""SAM 2's image encoder: Hiera's four stages, and the neck that makes three levels of features of them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from freesam import memory
from freesam.checkpoints.converted_io import blank_linear
from freesam.errors import FreesamError
from freesam.kernels import dispatch
from freesam.kernels.checks import refuse_gradient
from freesam.kernels.operands import Weight
from freesam.layers.attention import FusedAttention
from freesam.layers.base import Layer, freeze, frozen, has_hooks
from freesam.layers.block import FusedBlock
from freesam.layers.graph import replay_each
from freesam.layers.linear import WEIGHT_DTYPES, FloatLinear, swap_linears
from freesam.layers.mlp import FusedMlp
from freesam.torch_state import without_autocast

Levels = tuple[Tensor, ...]


@dataclass
class HieraShape:
    """Each stage after the first halves the grid's side, and doubles the width and the heads."""

    image_size: int
    width: int  # of the first stage
    heads: int
    stages: tuple[int, ...]  # how many blocks each has
    windows: tuple[int, ...]  # their side in each stage
    global_blocks: tuple[int, ...]  # those that attend over the whole grid
    position_side: int  # of the coarse position table
    channels: int = 256  # of the coarsest level

    def __post_init__(self) -> None:
        if self.image_size < 32 or self.image_size % 32:
            raise FreesamError(f"SAM 2's image size must be a multiple of 32, not {self.image_size}")


def _linear(inputs: int, outputs: int) -> FloatLinear:
    return FloatLinear(torch.empty(outputs, inputs), torch.empty(outputs))


def _block(inputs: int, width: int, heads: int, window: int) -> FusedBlock:
    pooled = inputs != width
    qkv, proj, scale = _linear(inputs, 3 * width), _linear(width, width), (width // heads) ** -0.5
    return FusedBlock(
        nn.LayerNorm(inputs, 1e-6),
        FusedAttention(qkv, proj, heads, scale, window_size=window, pooled=pooled),
        nn.LayerNorm(width, 1e-6),
        FusedMlp(_linear(width, 4 * width), _linear(4 * width, width)),
        _linear(inputs, width) if pooled else None,
    )


def early_layers_of(block: Any, index: int, stage_ends: Sequence[int]) -> Iterable[nn.Module]:
    """A block's layers that read the two finest grids, which stay fp16 in an int8 model: they are bound by
    memory, and rounding them would reach the fine levels."""
    if index <= stage_ends[1]:
        return block.modules()
    return (block.attn.qkv, block.proj) if index == stage_ends[1] + 1 else ()


class Trunk(Layer):
    """Images [B, 3, S, S] to each stage's tokens [B, H, W, C], in the images' dtype."""

    def __init__(self, shape: HieraShape) -> None:
        super().__init__()
        self.patch_embed: Any = nn.ModuleDict({"proj": freeze(nn.Conv2d(3, shape.width, 7, 4, 3))})
        self.pos_embed = frozen(torch.empty(1, shape.width, shape.position_side, shape.position_side))
        self.pos_embed_window = frozen(torch.empty(1, shape.width, shape.windows[0], shape.windows[0]))
        self.blocks: Any = nn.ModuleList()
        self.stage_ends = []
        for stage, count in enumerate(shape.stages):
            for index in range(count):
                before = max(0, stage - (index == 0))  # a stage's first block reads the previous one's grid
                window = 0 if len(self.blocks) in shape.global_blocks else shape.windows[before]
                widths = shape.width << before, shape.width << stage
                self.blocks.append(_block(*widths, shape.heads << stage, window))
            self.stage_ends.append(len(self.blocks) - 1)

    def embed(self, images: Tensor) -> Tensor:
        """The first block's input."""
        stem, side, dtype = self.patch_embed.proj, images.shape[2] // 4, images.dtype

        def operands() -> tuple[Tensor, Tensor]:
            repeats = side // self.pos_embed_window.shape[2]
            positions = F.interpolate(self.pos_embed, (side, side), mode="bicubic")
            positions = (positions + self.pos_embed_window.tile(repeats, repeats))[0].permute(1, 2, 0)
            return F.pad(stem.weight, (1, 0, 1, 0)).to(dtype), (positions + stem.bias).to(dtype).contiguous()

        sources = stem.weight, stem.bias, self.pos_embed, self.pos_embed_window
        return dispatch.backend(images.device).stem(images, *self.derived((side, dtype), operands, *sources))

    def forward(self, images: Tensor) -> Levels:
        tokens, stages = self.embed(images), []
        for index, block in enumerate(self.blocks):
            tokens = block(tokens)
            if index in self.stage_ends:
                stages.append(tokens)
        return tuple(stages)


class Neck(Layer):
    """The four stages' tokens to fp32 levels [B, H, W, C]. `skips` are the mask decoder's in Meta's model:
    here each is merged with the convolution before it, so the fine levels never have all the channels."""

    def __init__(self, shape: HieraShape) -> None:
        super().__init__()
        wide = shape.channels
        self.convs: Any = nn.ModuleList(freeze(nn.Conv2d(shape.width << n, wide, 1)) for n in (3, 2, 1, 0))
        self.skips: Any = nn.ModuleList(freeze(nn.Conv2d(wide, wide // n, 1)) for n in (8, 4))

    def _map(self, stage: int, x: Tensor, residual: Tensor | None = None) -> Tensor:
        convs = [self.convs[3 - stage], *self.skips[stage : stage + 1]]

        def merged() -> tuple[Weight, Tensor]:
            matrix, bias = convs[0].weight.flatten(1), convs[0].bias.detach()
            for skip in convs[1:]:  # sums, since a matmul would follow the process's TF32 setting
                after = skip.weight.flatten(1)
                matrix, bias = (after[:, :, None] * matrix).sum(1), (after * bias).sum(1) + skip.bias
            return Weight(matrix.to(x.dtype).contiguous()), bias

        operands = self.derived((stage, x.dtype), merged, *(t for conv in convs for t in conv.parameters()))
        kernels = dispatch.backend(x.device)
        y = kernels.linear(x.flatten(0, 2), *operands, dtype=torch.float32, residual=residual)
        return y.unflatten(0, x.shape[:3])

    def forward(self, *stages: Tensor) -> Levels:
        doubled = self._map(3, stages[3])[:, :, None, :, None].expand(-1, -1, 2, -1, 2, -1).flatten(0, 4)
        return self._map(0, stages[0]), self._map(1, stages[1]), self._map(2, stages[2], doubled)


class HieraEncoder(Layer):
    """Normalised images [B, 3, S, S] to fp32 levels [B, C, H, W] at 1/4, 1/8 and 1/16 of their side.

    The levels are channels-last in memory. A new encoder has its weights on the meta device.
    """

    def __init__(self, shape: HieraShape, precision: str = "fp32") -> None:
        super().__init__()
        self.shape, self.img_size, self.precision = shape, shape.image_size, precision
        with torch.device("meta"):
            self.trunk, self.neck = Trunk(shape), Neck(shape)
        floats = set(self.early_layers()) if precision == "int8" else set()
        swap_linears(self, lambda layer: blank_linear(layer, "fp16" if layer in floats else precision))

    def early_layers(self) -> Iterator[nn.Module]:
        for index, block in enumerate(self.trunk.blocks):
            yield from early_layers_of(block, index, self.trunk.stage_ends)

    def encode(self, images: Tensor) -> Levels:
        """The kernels of `forward` alone, on images of the activations' dtype. Gives [B, H, W, C]."""
        return self.neck(*self.trunk(images))

    @torch.compiler.disable
    def forward(self, x: Tensor) -> Levels:
        side, device = self.img_size, self.trunk.pos_embed.device
        if x.shape[1:] != (3, side, side) or not x.is_floating_point() or len(x) == 0:
            given = f"{x.dtype} {list(x.shape)}"
            raise FreesamError(f"the encoder takes floating-point B x 3 x {side} x {side}, not {given}")
        if x.device != device:
            raise FreesamError(f"the images are on {x.device} and the encoder is on {device}")
        refuse_gradient("the image", x)
        dtype = dispatch.activation_dtype(WEIGHT_DTYPES[self.precision], device)
        advice = memory.IMAGES if len(x) > 1 else memory.MODEL
        with advice, torch.no_grad(), without_autocast(device):
            if (levels := replay_each(self, self.encode, x, dtype)) is None:
                # A hook expects the whole batch. Otherwise one image at a time needs least memory.
                each = [self.encode(part.to(dtype)) for part in ([x] if has_hooks(self) else x.split(1))]
                levels = each[0] if len(each) == 1 else tuple(map(torch.cat, zip(*each, strict=True)))
        return tuple(level.permute(0, 3, 1, 2) for level in levels)

    def extra_repr(self) -> str:
        return f"precision={self.precision}"
