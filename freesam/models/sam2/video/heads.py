"""The mask decoder as tracking uses it: one mask per object, with its pointer and whether it is there."""

import math
import warnings
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from freesam.errors import FallbackWarning
from freesam.kernels import dispatch
from freesam.kernels.decoder_operands import Affine, Image
from freesam.models.decoder import network
from freesam.models.decoder.prompts import Prompts, moved, pack
from freesam.models.decoder.runner import MOST_TOKENS, Runner, length_of, padded_length
from freesam.models.decoder.variants import Wanted
from freesam.models.sam2.model import Sam2
from freesam.models.sam2.video.weights import WIDTH, Weights

ABSENT = -1024.0  # every logit of an object that is not in the frame


class Features(NamedTuple):
    """A frame's three levels, in fp32."""

    coarse: Tensor  # [h w, C]
    fine: Tensor  # [1, 4 h, 4 w, C / 8]
    middle: Tensor  # [1, 2 h, 2 w, C / 4]

    @classmethod
    def of(cls, fine: Tensor, middle: Tensor, coarse: Tensor) -> "Features":
        """From the encoder's levels of one frame, each [1, C, H, W]."""
        coarse, fine, middle = (x.float().permute(0, 2, 3, 1).contiguous() for x in (coarse, fine, middle))
        return cls(coarse.flatten(0, 2), fine, middle)


class Found(NamedTuple):
    """B objects on one frame."""

    logits: Tensor  # [B, 1, 4 h, 4 w]
    pointer: Tensor  # [B, C]
    presence: Tensor  # [B, 1]: a logit


class Heads:
    """It reads the model's decoder in place, and so takes the model at each call."""

    def __init__(self, model: Sam2, runner: Runner, weights: Weights) -> None:
        self.runner, self.no_pointer = runner, weights.tensor("no_obj_ptr", 1, WIDTH)
        self.shrinking = (weights / "mask_downsample").affine(1, 1, 4, 4)
        self.to_pointer = [
            Affine(*(weights / "obj_ptr_proj" / "layers" / i).affine(WIDTH, WIDTH)) for i in range(3)
        ]
        self.no_points = Prompts(self.no_pointer.new_zeros((1, 1, 2)), self.no_pointer.new_full((1, 1), -1))
        self._no_points_packed = self._packed(model, self.no_points)

    @staticmethod
    def _packed(model: Sam2, prompt: Prompts) -> Tensor:
        padded = dispatch.backend(model.device).uses_triton
        return pack(prompt, model, (padded_length if padded else length_of)(model, prompt)).to(model.device)

    def __call__(
        self, model: Sam2, image: Tensor, features: Features, prompt: Prompts, multimask: bool
    ) -> Found:
        """image: each object's coarse features [B, h w, C]. They share the prompt, whose boxes are points."""
        reason = self.runner.unsupported_reason
        if length_of(model, prompt) > MOST_TOKENS and dispatch.backend(image.device).uses_triton:
            reason = (
                reason or f"a prompt has more than {MOST_TOKENS - length_of(model, Prompts()) - 1} points"
            )
        if reason:
            warnings.warn(f"running the slower torch decoder: {reason}", FallbackWarning, stacklevel=2)
        decode = _by_modules if reason else self._by_kernels
        logits, scores, tokens, presence = decode(model, image, features, prompt, multimask)
        best = scores.argmax(1)[:, None, None]
        logits, (pointer,) = (
            logits.take_along_dim(best[..., None], 1),
            tokens.take_along_dim(best, 1).unbind(1),
        )
        for layer in self.to_pointer:
            (pointer,) = dispatch.backend(image.device).project(
                [pointer], [layer], relu=layer is not self.to_pointer[-1]
            )
        is_there = presence > 0
        return Found(
            logits.where(is_there[..., None, None], ABSENT),
            pointer.where(is_there, self.no_pointer),
            presence,
        )

    def _by_kernels(
        self, model: Sam2, image: Tensor, features: Features, prompt: Prompts, multimask: bool
    ) -> tuple[Tensor, ...]:
        decoder, masks = model.sam_mask_decoder, prompt.masks
        dense = (
            model.sam_prompt_encoder.no_mask_embed.weight
            if masks is None
            else network.embed_masks(model, masks)
        )
        packed = self._no_points_packed if prompt is self.no_points else self._packed(model, prompt)
        wanted, rows = Wanted.of(decoder, multimask), Image(image + dense, self.runner.positions(model))
        logits, scores, tokens = network.run(
            model, packed.repeat(len(image), 1, 1), rows, features[1:], wanted, -math.inf
        )
        (presence,) = network.through([decoder.pred_obj_score_head], [tokens[:, 1 + decoder.num_mask_tokens]])
        return logits, scores, tokens[:, 1 : 1 + decoder.num_mask_tokens][:, wanted.masks], presence

    def given(self, model: Sam2, features: Features, mask: Tensor) -> Found:
        """For an object whose mask [1, 1, S, S] is given, as 0 and 1. The decoder only makes its pointer."""
        weight, bias = self.shrinking
        small = (F.pixel_unshuffle(mask, 4) * weight.view(16, 1, 1)).sum(1, keepdim=True) + bias
        found = self(model, features.coarse[None], features, self.no_points._replace(masks=small), False)
        logits = F.interpolate(20 * mask - 10, small.shape[2:], mode="bilinear", antialias=True)
        is_there = (mask > 0).any().view(1, 1)
        return Found(logits, found.pointer.where(is_there, self.no_pointer), 20 * is_there.float() - 10)


def _by_modules(
    model: Any, image: Tensor, features: Features, prompt: Prompts, multimask: bool
) -> tuple[Tensor, ...]:
    encoder, skips = model.sam_prompt_encoder, [level.permute(0, 3, 1, 2) for level in features[1:]]
    points, labels = (
        moved(part, image.device).expand(len(image), *part.shape[1:])
        for part in prompt[:2]
        if part is not None
    )
    grid = image.mT.unflatten(2, encoder.image_embedding_size)
    return model.sam_mask_decoder(
        grid, encoder.get_dense_pe(), *encoder((points, labels), None, prompt.masks), multimask, False, skips
    )
