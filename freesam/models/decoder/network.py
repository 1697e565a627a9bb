"""The prompt encoder and mask decoder of SAM 1 and SAM 2, computed by our kernels.

The parameters are read in place at every call, so a decoder that is being trained is never stale. Plain
attributes, such as a norm's `eps`, are fixed in a CUDA graph or a plan.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from freesam.kernels import dispatch
from freesam.kernels.decoder_operands import Affine, Image, Upscaling
from freesam.kernels.plans import Planned
from freesam.layers.base import norm_of
from freesam.models.decoder.variants import Wanted, is_sam2


def _affine(layer: Any) -> Affine:
    return Affine(layer.weight, layer.bias)


def embed(sam: Any, prompts: Tensor) -> Tensor:
    encoder, decoder = sam.prompt_encoder, sam.mask_decoder
    learned = *encoder.point_embeddings, encoder.not_a_point_embed, decoder.iou_token, decoder.mask_tokens
    presence = [decoder.obj_score_token] if is_sam2(decoder) else []
    table = torch.cat([part.weight for part in (*learned, *presence)])
    frequencies = encoder.pe_layer.positional_encoding_gaussian_matrix
    return dispatch.backend(prompts.device).embed(prompts, frequencies, table)


def embed_masks(sam: Any, masks: Tensor) -> Tensor:
    """Mask prompts [B, 1, 4 h, 4 w] as [B, h w, C]. Unlike torch's convolutions, in full fp32, and with the
    same result in any batch."""
    kernels, layers, x = (
        dispatch.backend(masks.device),
        sam.prompt_encoder.mask_downscaling,
        masks.movedim(1, 3),
    )
    for layer in layers:
        if isinstance(layer, torch.nn.Conv2d):
            assert layer.bias is not None
            side = layer.kernel_size[0]
            patches = x.unfold(1, side, side).unfold(2, side, side).flatten(3).contiguous()
            (x,) = kernels.project([patches], [Affine(layer.weight.flatten(1), layer.bias)])
        else:
            x = layer(x.reshape(-1, x.shape[3], 1, 1)).view(x.shape)
    return x.flatten(1, 2)


class _Pass:
    """One batch of prompts on its way through the two-way transformer."""

    def __init__(self, prompts: Tensor, tokens: Tensor, image: Image) -> None:
        self.kernels = dispatch.backend(prompts.device)
        self.prompts, self.image = prompts, image
        self.tokens = self.first_tokens = tokens  # the initial tokens also serve as the positional encoding

    def project(self, layers: Sequence[Any], inputs: Sequence[Tensor], **options: Any) -> Sequence[Tensor]:
        return self.kernels.project(inputs, [_affine(layer) for layer in layers], **options)

    def project_tokens(self, *layers: Any, placed: int, relu: bool = False) -> Sequence[Tensor]:
        """The first `placed` layers see the tokens with their positions."""
        inputs = [self.tokens] * len(layers)
        return self.project(layers, inputs, add=self.first_tokens, adding=placed, relu=relu)

    def update(self, layer: Any, x: Tensor, norm: Any, *, replace: bool = False) -> None:
        (y,) = self.project([layer], [x], residual=None if replace else self.tokens)
        self.tokens = self.kernels.layer_norm(y.flatten(0, 1), norm_of(norm)).view(y.shape)

    def read_image(self, attention: Any, norm: Any) -> None:
        (q,) = self.project_tokens(attention.q_proj, placed=1)
        key, value = _affine(attention.k_proj), _affine(attention.v_proj)
        mixed = self.kernels.attend_to_image(q, self.image, key, value, attention.num_heads)
        self.update(attention.out_proj, mixed, norm)

    def block(self, block: Any) -> None:
        own, back, plain = block.self_attn, block.cross_attn_image_to_token, block.skip_first_layer_pe
        q, k, v = self.project_tokens(own.q_proj, own.k_proj, own.v_proj, placed=0 if plain else 2)
        mixed = self.kernels.attend_among_tokens(q, k, v, self.prompts, own.num_heads)
        self.update(own.out_proj, mixed, block.norm1, replace=plain)
        self.read_image(block.cross_attn_token_to_image, block.norm2)
        (hidden,) = self.project_tokens(block.mlp.lin1, placed=0, relu=True)
        self.update(block.mlp.lin2, hidden, block.norm3)
        k, v = self.project_tokens(back.k_proj, back.v_proj, placed=1)
        layers = _affine(back.q_proj), _affine(back.out_proj), norm_of(block.norm4)
        image_tokens = self.kernels.attend_to_tokens(self.image, k, v, self.prompts, *layers, back.num_heads)
        self.image = self.image._replace(tokens=image_tokens)


def through(mlps: Sequence[Any], xs: Sequence[Tensor]) -> Sequence[Tensor]:
    """MLPs of one shape, each on rows [B, C] of its own."""
    stages = list(zip(*(mlp.layers for mlp in mlps), strict=True))
    for layers in stages:
        affines = [_affine(layer) for layer in layers]
        xs = dispatch.backend(xs[0].device).project(xs, affines, relu=layers is not stages[-1])
    return xs


def transform(
    prompts: Tensor, tokens: Tensor, image_tokens: Tensor, positions: Tensor, decoder: Any, masks: range
) -> tuple[Tensor, ...]:
    """The two-way transformer and the heads on its tokens, which do nothing but launch kernels.

    Gives the prompts' and the image's new tokens, every mask's score, and a filter for each of `masks`.
    """
    transformer, state = decoder.transformer, _Pass(prompts, tokens, Image(image_tokens, positions))
    for block in transformer.layers:
        state.block(block)
    state.read_image(transformer.final_attn_token_to_image, transformer.norm_final_attn)
    mlps, each = decoder.output_hypernetworks_mlps, state.tokens.unbind(1)
    (scores,) = through([decoder.iou_prediction_head], each[:1])
    filters = through([mlps[mask] for mask in masks], [each[1 + mask] for mask in masks])
    return state.tokens, state.image.tokens, scores, *filters


class Output(NamedTuple):
    logits: Tensor  # [B, M, 4 h, 4 w]
    scores: Tensor  # [B, M]
    tokens: Tensor  # [B, T, C]: the score's, every mask's, SAM 2's presence token, and then the prompt's


def run(
    sam: Any,
    prompts: Tensor,
    image: Image,
    skips: tuple[Tensor, ...],
    wanted: Wanted,
    floor: float,
    counts: Sequence[int] = (),
    planned: Planned | None = None,
) -> Output:
    """See `Upscaling` for `skips`, and `upscale` for `floor`.

    counts: if `skips` are of several images, how many of the prompts each has.
    planned: `transform`, with the plans that are valid for this model.
    """
    masks = slice(None) if wanted.fallback else wanted.masks
    decoder, kernels = sam.mask_decoder, dispatch.backend(prompts.device)
    operands, options = (
        (prompts, embed(sam, prompts), *image),
        (decoder, range(decoder.num_mask_tokens)[masks]),
    )
    tokens, image_tokens, scores, *each = (
        planned(operands, *options) if planned else transform(*operands, *options)
    )
    scores, filters = scores[:, masks], torch.stack(each, 1)
    if is_sam2(decoder) and decoder.iou_prediction_head.sigmoid_output:
        scores = scores.sigmoid()
    first, norm, _, second, _ = decoder.output_upscaling
    layers = Upscaling(_affine(first), norm_of(norm), _affine(second), skips)
    grid = sam.prompt_encoder.image_embedding_size
    # The fallback reads the single mask's logits, whatever its score.
    needs = (
        scores.amax(1, keepdim=True).expand_as(scores) if wanted.fallback and floor > -math.inf else scores
    )
    if skips and len(counts) > 1:
        own = (layers._replace(skips=levels) for levels in zip(*(x.split(1) for x in skips), strict=True))
        parts = zip(own, *(x.split(list(counts)) for x in (image_tokens, filters, needs)), strict=True)
        logits = torch.cat([kernels.upscale(x, grid, one, *rest, floor) for one, x, *rest in parts])
    else:
        logits = kernels.upscale(image_tokens, grid, layers, filters, needs, floor)
    return Output(*(wanted.fallback.choose(logits, scores) if wanted.fallback else (logits, scores)), tokens)
