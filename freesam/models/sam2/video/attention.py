"""Memory attention: a frame's features, as each object sees them after reading its memories.

With one head, the output projection can be composed with the values'. Self-attention then needs none, and
cross-attention averages the 64-channel memories and projects only the average.
"""

import torch
from torch import Tensor

from freesam.errors import FreesamError
from freesam.kernels import dispatch
from freesam.kernels.decoder_operands import Affine
from freesam.kernels.memory_operands import POINTER_TOKENS, Bank, Tokens
from freesam.models.sam2.positions import sine_positions
from freesam.models.sam2.video.recall import RECENT
from freesam.models.sam2.video.weights import MEMORY_WIDTH, WIDTH, Weights, composed, feed_forward

_LAYERS = 4
_HIDDEN = 2048
_EPS = 1e-5


def _for_rotary(inputs: int, *layers: Weights) -> tuple[Tensor, Tensor]:
    """The layers stacked, their outputs reordered from adjacent pairs to `rotary_linear`'s quarters."""
    matrices, biases = (
        torch.stack(parts).unflatten(1, (2, -1, 2)).transpose(2, 3).flatten(1, 3).contiguous()
        for parts in zip(*(layer.affine(WIDTH, inputs) for layer in layers), strict=True)
    )
    return matrices.to(layers[0].dtype), biases


class _Layer:
    def __init__(self, weights: Weights, side: int, rounded: bool) -> None:
        own, cross = weights / "self_attn", weights / "cross_attn_image"
        self.side, self.rounded = side, rounded
        self.norms = [(weights / f"norm{i}").norm(WIDTH, _EPS) for i in (1, 2, 3)]
        self.own_qk, self.cross_q = (
            _for_rotary(WIDTH, own / "q_proj", own / "k_proj"),
            _for_rotary(WIDTH, cross / "q_proj"),
        )
        self.own_values, self.cross_values = (
            weights.operands(
                *composed((part / "v_proj").affine(WIDTH, n), (part / "out_proj").affine(WIDTH, WIDTH))
            )
            for part, n in ((own, WIDTH), (cross, MEMORY_WIDTH))
        )
        self.mlp = (weights / "linear1").linear(_HIDDEN, WIDTH), (weights / "linear2").linear(WIDTH, _HIDDEN)

    def __call__(self, x: Tensor, keys: Tokens, memories: Tensor, bank: Bank) -> Tensor:
        """x is [B, N, C], or [1, N, C] in the first layer, whose self-attention all objects share."""
        kernels = dispatch.backend(x.device)
        rows = kernels.layer_norm(x.flatten(0, 1), self.norms[0])
        q, k = kernels.rotary_linear(rows.view(x.shape), *self.own_qk, self.side, rounded=self.rounded)
        v = kernels.linear(rows, *self.own_values, dtype=x.dtype).view(x.shape)
        x = kernels.memory_attention(q, k, v, residual=x)

        rows = kernels.layer_norm(x.flatten(0, 1), self.norms[1])
        (q,) = kernels.rotary_linear(rows.view(x.shape), *self.cross_q, self.side, rounded=self.rounded)
        mean = kernels.memory_attention(q, keys, memories, bank)
        each = x.expand(len(mean), -1, -1).flatten(0, 1).contiguous()
        rows = kernels.linear(mean.flatten(0, 1), *self.cross_values, dtype=x.dtype, residual=each)
        return feed_forward(rows, self.norms[2], *self.mlp, rows, relu=True).unflatten(0, mean.shape[:2])


class MemoryAttention:
    def __init__(self, weights: Weights, side: int, rounded: bool) -> None:
        """side: of the grid of features. rounded: whether queries and keys may be int8."""
        layers = [weights / "memory_attention" / "layers" / index for index in range(_LAYERS + 1)]
        if "" in layers.pop():
            raise FreesamError(
                f"this SAM 2 cannot track: its memory attention has more than {_LAYERS} layers"
            )
        self.side, self.rounded, self.dtype = side, rounded, weights.dtype
        self.layers = [_Layer(layer, side, rounded) for layer in layers]
        self.keys = _for_rotary(MEMORY_WIDTH, *(layer / "cross_attn_image" / "k_proj" for layer in layers))
        self.norm = (weights / "memory_attention" / "norm").norm(WIDTH, _EPS)
        self.frame_ages = weights.tensor("maskmem_tpos_enc", RECENT + 1, 1, 1, MEMORY_WIDTH).flatten(1)
        device = self.frame_ages.device
        self.positions, self.memory_positions = (
            sine_positions(width, side, device).flatten(1).T.contiguous() for width in (WIDTH, MEMORY_WIDTH)
        )
        self.pointer_ages = None  # SAM 2.0's pointers have none
        if "obj_ptr_tpos_proj" in weights:
            self.pointer_ages = Affine(*(weights / "obj_ptr_tpos_proj").affine(MEMORY_WIDTH, WIDTH))
        steps = torch.arange(WIDTH // 2, device=device) // 2
        self.periods = 10000 ** (steps.float() * 4 / WIDTH)

    def bank(self, layout: Tensor) -> Bank:
        """layout [B, 2 + R] has each object's counts of memories and pointers, and then their ages."""
        frames, pointers, ages = layout[:, :1], layout[:, 1:2], layout[:, 2:]
        in_frames = frames * self.side**2
        ends = torch.cat([in_frames, torch.add(in_frames, pointers, alpha=POINTER_TOKENS)], 1).int()
        is_frame = torch.arange(ages.shape[1], device=ages.device) < frames
        of_pointers: Tensor | float = 0.0
        if self.pointer_ages is not None:
            angles = ages[..., None] / self.periods
            waves = torch.cat([angles.sin(), angles.cos()], -1)
            (of_pointers,) = dispatch.backend(ages.device).project([waves], [self.pointer_ages])
        of_frames = self.frame_ages[(ages * is_frame).long()]
        return Bank(ends, self.memory_positions, torch.where(is_frame[..., None], of_frames, of_pointers))

    def __call__(self, features: Tensor, memories: Tensor, layout: Tensor) -> Tensor:
        """fp32 [B, N, C], from features [N, C] and each object's memory tokens [B, T, 64]."""
        kernels, bank = dispatch.backend(features.device), self.bank(layout)
        x = torch.add(features, self.positions, alpha=0.1).to(self.dtype)[None]
        keys = kernels.rotary_linear(memories, *self.keys, self.side, bank, rounded=self.rounded)
        for layer, own_keys in zip(self.layers, keys, strict=True):
            x = layer(x, own_keys, memories, bank)
        return kernels.layer_norm(x.flatten(0, 1).float(), self.norm).view(x.shape)
