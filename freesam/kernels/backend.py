"""The interface between layers and a device's kernels."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from freesam.kernels import reference
from freesam.kernels.operands import Norm, Quantized, Smoothing
from freesam.kernels.reference import decoder, masks, memory, regions, resize


class Shape(NamedTuple):
    """What decides which kernel a layer gets."""

    dtype: torch.dtype  # of the operands
    inputs: int  # channels; for attention, of one head
    outputs: int = 0  # for the mask decoder, its image tokens
    window: tuple[int, int] | None = None
    whole_grid: bool = False  # whether the window is all of the grid
    pooled: bool = False  # whether the queries are
    rows: torch.dtype | None = None  # the dtype of a float layer's input
    head: int = 0  # for a matmul with a `QueryKey`, its size


class Backend:
    """The reference kernels, in plain torch. A subclass replaces those that it has faster versions of."""

    name = "reference"
    uses_triton = False
    prefers_sdpa = False  # whether torch's attention beats `attention`, which also computes the log-sum-exp
    int8_activations = torch.float32  # the dtype that passes between int8 layers
    NARROW = 0  # the widest 16-bit rows for which `norm_linear` and `mlp` beat their steps
    PATCH = 0  # on such rows, `norm_attention` beats its steps if windows tile squares of this side
    SMALL = 0  # the widest attention whose output projection is faster in 16 bits than quantized first

    # Explicit types mark where the reference takes extra arguments that no other backend needs.
    @staticmethod
    def quantize(x: Tensor, smoothing: Smoothing, norm: Norm | None = None) -> Quantized:
        return reference.quantize(x, smoothing, norm)

    layer_norm = staticmethod(reference.layer_norm)
    linear = staticmethod(reference.linear)
    linear_quantize: Callable[..., Quantized] = staticmethod(reference.linear_quantize)
    int8_matmul = staticmethod(reference.int8_matmul)
    norm_linear = staticmethod(reference.norm_linear)
    mlp: Callable[..., Tensor] = staticmethod(reference.mlp)
    stem = staticmethod(reference.stem)
    attention = staticmethod(reference.attention)
    grid_attention = staticmethod(reference.grid_attention)
    window_attention: Callable[..., Tensor] = staticmethod(reference.window_attention)
    tiled_attention: Callable[..., Tensor] = staticmethod(reference.tiled_attention)
    norm_attention: Callable[..., Tensor] = staticmethod(reference.norm_attention)
    conv_norm: Callable[..., Tensor] = staticmethod(reference.conv_norm)

    encoder_input = staticmethod(resize.encoder_input)
    stretch = staticmethod(resize.stretch)
    resize = staticmethod(resize.resize)

    embed = staticmethod(decoder.embed)
    project: Callable[..., Sequence[Tensor]] = staticmethod(decoder.project)
    attend_among_tokens = staticmethod(decoder.attend_among_tokens)
    attend_to_image: Callable[..., Tensor] = staticmethod(decoder.attend_to_image)
    attend_to_tokens: Callable[..., Tensor] = staticmethod(decoder.attend_to_tokens)
    upscale: Callable[..., Tensor] = staticmethod(decoder.upscale)

    enlarge = staticmethod(masks.enlarge)
    measure = staticmethod(masks.measure)
    edges = staticmethod(masks.edges)
    small_regions = staticmethod(regions.small_regions)

    rotary_linear = staticmethod(memory.rotary_linear)
    memory_attention: Callable[..., Tensor] = staticmethod(memory.memory_attention)
    mask_stem = staticmethod(memory.mask_stem)
    depthwise = staticmethod(memory.depthwise)

    def __init__(self) -> None:
        self.failures: dict[str, str] = {}  # the kernels that did not compile, and why

    def is_narrow(self, weights: torch.dtype, rows: torch.dtype, channels: int) -> bool:
        """Whether `norm_linear` and `mlp` beat their steps on such operands, and `linear` takes them too."""
        return weights == rows and rows.itemsize == 2 and channels <= self.NARROW

    def explain(self, kernel: str, shape: Shape | None = None) -> str:
        """Which version of a kernel runs for this shape, and why if there is a faster one."""
        return self.name

    def describe(self, device: torch.device) -> list[tuple[str, str]]:
        """The rows of `freesam info`."""
        return []


REFERENCE = Backend()
KERNELS = [name for name, value in vars(Backend).items() if isinstance(value, staticmethod)]
