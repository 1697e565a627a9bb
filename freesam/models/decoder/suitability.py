"""Whether a model's prompt encoder and mask decoder are the ones that our kernels compute."""

from types import FunctionType
from typing import Any

import torch
from torch import nn

from freesam.layers.base import tensors_of, walk
from freesam.layers.watch import Watch
from freesam.models.decoder.variants import is_sam2
from freesam.models.replaced import is_users

_TORCH_PARTS = ("Conv2d", "ConvTranspose2d", "Embedding", "LayerNorm", "Linear", "ModuleList", "Sequential")
_SAM_PARTS = (
    *("Attention", "LayerNorm2d", "MLP", "MLPBlock", "MaskDecoder", "PositionEmbeddingRandom"),
    *("PromptEncoder", "TwoWayAttentionBlock", "TwoWayTransformer"),
)
_PARTS = {("torch", name) for name in (*_TORCH_PARTS, "GELU", "ReLU")}
_PARTS |= {("segment_anything", name) for name in _SAM_PARTS}
_PARTS |= {("freesam", name) for name in ("Sam2MaskDecoder", "Sam2Mlp", "Sam2PromptEncoder")}
_UPSCALING = ["ConvTranspose2d", "LayerNorm2d", "GELU", "ConvTranspose2d", "GELU"]
_HEADS = 8


def parts_of(sam: Any) -> list[nn.Module]:
    return walk(sam.prompt_encoder) + walk(sam.mask_decoder)


def _methods(kind: type) -> list[object]:
    return [value for value in vars(kind).values() if type(value) is FunctionType]


class DecoderWatch:
    """Detects changes that invalidate `unsupported_reason` or a CUDA graph's addresses."""

    def __init__(self, sam: Any) -> None:
        classes = [vars(kind) for kind in dict.fromkeys(map(type, parts_of(sam)))]
        self._watch = Watch([sam.prompt_encoder, sam.mask_decoder], sam.prompt_encoder.buffers(), classes)
        self._grid = tuple(sam.prompt_encoder.image_embedding_size)

    def is_current(self, sam: Any) -> bool:
        encoder = sam.prompt_encoder
        is_same = self._watch.is_current([encoder, sam.mask_decoder])
        return is_same and tuple(encoder.image_embedding_size) == self._grid


def unsupported_reason(sam: Any) -> str | None:
    """Why the model's own modules have to decode, or None."""
    if hasattr(sam.mask_decoder, "hf_token"):
        return "it is SAM-HQ's own decoder"
    parts = parts_of(sam)
    for part in parts:
        kind = type(part)
        if (kind.__module__.partition(".")[0], kind.__name__) not in _PARTS:
            return f"it has a {kind.__name__} that is not segment-anything's"
        patched = any(map(callable, vars(part).values())) or any(map(is_users, _methods(kind)))
        if patched or part._forward_hooks or part._forward_pre_hooks:
            return f"a {kind.__name__} in it has a hook or a replaced method"
    if not all(tensor.dtype == torch.float32 and tensor.is_contiguous() for tensor in tensors_of(parts)):
        return "its weights are not plain fp32"
    released = _is_as_released(sam.mask_decoder, sam.prompt_encoder)
    return None if released else "its layers differ from the released SAM's"


def _is_as_released(decoder: Any, encoder: Any) -> bool:
    width, blocks, upscaling = decoder.transformer_dim, decoder.transformer.layers, decoder.output_upscaling
    parts: list[Any] = walk(decoder)
    attentions = [part for part in parts if hasattr(part, "q_proj")]
    sizes = [width, *(attention.internal_dim for attention in attentions)]
    sigmoid = decoder.iou_prediction_head if is_sam2(decoder) else None
    return (
        32 <= width <= 256
        and len(blocks) > 0
        and len(encoder.point_embeddings) == 4
        and all(size & (size - 1) == 0 for size in sizes)
        and all(attention.num_heads == _HEADS for attention in attentions)
        and all(isinstance(block.mlp.act, nn.ReLU) for block in blocks)
        and [type(part).__name__ for part in upscaling] == _UPSCALING
        and all(part.approximate == "none" for part in upscaling[2::2])
        and [part.weight.shape[1:] for part in upscaling[::3]] == [(width // n, 2, 2) for n in (4, 8)]
        and not any(getattr(part, "sigmoid_output", False) for part in parts if part is not sigmoid)
        and all(getattr(part, "bias", 0) is not None for part in parts)
    )
