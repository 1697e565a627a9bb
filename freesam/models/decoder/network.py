"""segment-anything's prompt encoder and mask decoder, computed by our kernels.

The parameters are read where they are, at every call, so a decoder that is being trained is never stale.
"""

from typing import Any

import torch
from torch import Tensor

from freesam.kernels import dispatch
from freesam.kernels.decoder_operands import Affine, Image, Upscaling
from freesam.layers.base import norm_of


def _affine(layer: Any) -> Affine:
    return Affine(layer.weight, layer.bias)


def embed(sam: Any, prompts: Tensor) -> Tensor:
    encoder, decoder = sam.prompt_encoder, sam.mask_decoder
    learned = *encoder.point_embeddings, encoder.not_a_point_embed, decoder.iou_token, decoder.mask_tokens
    table = torch.cat([part.weight for part in learned])
    frequencies = encoder.pe_layer.positional_encoding_gaussian_matrix
    return dispatch.part("decoder", prompts.device).embed(prompts, frequencies, table)


class _Pass:
    """One batch of prompts on its way through the two-way transformer."""

    def __init__(self, prompts: Tensor, tokens: Tensor, image: Image) -> None:
        self.kernels = dispatch.part("decoder", prompts.device)
        self.layer_norm = dispatch.backend(prompts.device).layer_norm
        self.prompts, self.image = prompts, image
        self.tokens = self.first_tokens = tokens  # as they began, they are the tokens' positions

    def project(self, layer: Any, x: Tensor, **options: Any) -> Tensor:
        return self.kernels.project(x, _affine(layer), **options)

    def update(self, layer: Any, x: Tensor, norm: Any, *, replace: bool = False) -> None:
        sums = self.project(layer, x, residual=None if replace else self.tokens)
        self.tokens = self.layer_norm(sums.flatten(0, 1), norm_of(norm)).view(sums.shape)

    def read_image(self, attention: Any, norm: Any) -> None:
        q = self.project(attention.q_proj, self.tokens, add=self.first_tokens)
        key, value = _affine(attention.k_proj), _affine(attention.v_proj)
        mixed = self.kernels.attend_to_image(q, self.image, key, value, attention.num_heads)
        self.update(attention.out_proj, mixed, norm)

    def block(self, block: Any) -> None:
        own, plain = block.self_attn, block.skip_first_layer_pe
        add = None if plain else self.first_tokens
        q, k = (self.project(layer, self.tokens, add=add) for layer in (own.q_proj, own.k_proj))
        v = self.project(own.v_proj, self.tokens)
        mixed = self.kernels.attend_among_tokens(q, k, v, self.prompts, own.num_heads)
        self.update(own.out_proj, mixed, block.norm1, replace=plain)
        self.read_image(block.cross_attn_token_to_image, block.norm2)
        self.update(block.mlp.lin2, self.project(block.mlp.lin1, self.tokens, relu=True), block.norm3)
        back = block.cross_attn_image_to_token
        k, v = (
            self.project(back.k_proj, self.tokens, add=self.first_tokens),
            self.project(back.v_proj, self.tokens),
        )
        layers = _affine(back.q_proj), _affine(back.out_proj), norm_of(block.norm4)
        cells = self.kernels.attend_to_tokens(self.image, k, v, self.prompts, *layers, back.num_heads)
        self.image = self.image._replace(cells=cells)

    def head(self, mlp: Any, token: int) -> Tensor:
        x = self.tokens[:, token]
        for layer in mlp.layers:
            x = self.project(layer, x, relu=layer is not mlp.layers[-1])
        return x


def run(sam: Any, prompts: Tensor, image: Image, *, masks: slice, floor: float) -> tuple[Tensor, Tensor]:
    """Logits [B, M, 4 h, 4 w] and scores [B, M] of the chosen masks. See `upscale` for `floor`."""
    decoder, state = sam.mask_decoder, _Pass(prompts, embed(sam, prompts), image)
    transformer, (first, norm, _, second, _) = decoder.transformer, decoder.output_upscaling
    for block in transformer.layers:
        state.block(block)
    state.read_image(transformer.final_attn_token_to_image, transformer.norm_final_attn)
    scores = state.head(decoder.iou_prediction_head, 0)[:, masks]
    heads = list(enumerate(decoder.output_hypernetworks_mlps, 1))[masks]
    filters = torch.stack([state.head(mlp, token) for token, mlp in heads], 1)
    layers, grid = (
        Upscaling(_affine(first), norm_of(norm), _affine(second)),
        sam.prompt_encoder.image_embedding_size,
    )
    return state.kernels.upscale(state.image.cells, grid, layers, filters, scores, floor), scores
