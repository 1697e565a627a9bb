"""SAM 2's prompt encoder and mask decoder as torch modules, for training. They are called as Meta's are."""

from collections.abc import Sequence
from typing import Any

import torch
from segment_anything.modeling import MaskDecoder, PromptEncoder, TwoWayTransformer
from segment_anything.modeling.mask_decoder import MLP
from torch import Tensor, nn

from freesam.models.decoder.variants import Wanted


class Sam2PromptEncoder(PromptEncoder):
    """Points labelled 2 and 3 are a box's top left and bottom right."""

    def __init__(self, width: int, image_size: int) -> None:
        super().__init__(width, (image_size // 16,) * 2, (image_size,) * 2, mask_in_chans=16)

    def _embed_points(self, points: Tensor, labels: Tensor, pad: bool) -> Tensor:
        tokens = super()._embed_points(points, labels, pad)
        labels = nn.functional.pad(labels, (0, int(pad)))[..., None]
        return tokens + sum((labels == kind) * self.point_embeddings[kind].weight for kind in (2, 3))


class Sam2Mlp(MLP):
    """A two-way block's MLP, with Meta's tensor names and the attributes of SAM 1's."""

    act = nn.ReLU()
    lin1 = property(lambda self: self.layers[0])
    lin2 = property(lambda self: self.layers[1])


class Sam2MaskDecoder(MaskDecoder):
    """Meta's `conv_s0` and `conv_s1` are not here: they are the encoder's `neck.skips`."""

    def __init__(self, width: int) -> None:
        super().__init__(transformer_dim=width, transformer=TwoWayTransformer(2, width, 8, 2048))
        for block in self.transformer.layers:
            block.mlp = Sam2Mlp(width, 2048, width, 2)
        self.iou_prediction_head.sigmoid_output = True
        self.obj_score_token = nn.Embedding(1, width)
        self.pred_obj_score_head = MLP(width, width, 1, 3)
        self.dynamic_multimask_via_stability = True
        self.dynamic_multimask_stability_delta = 0.05
        self.dynamic_multimask_stability_thresh = 0.98

    def forward(
        self,
        image_embeddings: Tensor,
        image_pe: Tensor,
        sparse_prompt_embeddings: Tensor,
        dense_prompt_embeddings: Tensor,
        multimask_output: bool,
        repeat_image: bool,
        high_res_features: Sequence[Tensor],
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Logits [B, M, 4 h, 4 w], scores [B, M], the masks' tokens [B, M, C] and presence logits [B, 1]."""
        prompts = sparse_prompt_embeddings, dense_prompt_embeddings
        *every, tokens, presence = self.predict_masks(
            image_embeddings, image_pe, *prompts, repeat_image, high_res_features
        )
        masks, fallback = Wanted.of(self, multimask_output)
        logits, scores = fallback.choose(*every) if fallback else (x[:, masks] for x in every)
        return logits, scores, tokens[:, masks], presence

    def predict_masks(
        self,
        image_embeddings: Tensor,
        image_pe: Tensor,
        sparse_prompt_embeddings: Tensor,
        dense_prompt_embeddings: Tensor,
        repeat_image: bool,
        high_res_features: Sequence[Tensor],
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """As `forward`, for all four masks. One image serves every prompt, whatever `repeat_image` says."""
        batch, (fine, middle) = len(sparse_prompt_embeddings), high_res_features
        own = torch.cat([part.weight for part in (self.obj_score_token, self.iou_token, self.mask_tokens)])
        tokens = torch.cat([own.expand(batch, -1, -1), sparse_prompt_embeddings], 1)
        image = (image_embeddings + dense_prompt_embeddings).expand(batch, -1, -1, -1)
        tokens, rows = self.transformer(image, image_pe, tokens)
        layers: Any = self.output_upscaling
        pixels = layers[1:3](layers[0](rows.mT.reshape(image.shape)) + middle)
        pixels = layers[4](layers[3](pixels) + fine)
        mask_tokens = tokens[:, 2 : len(own)]
        pairs = zip(self.output_hypernetworks_mlps, mask_tokens.unbind(1), strict=True)
        logits = torch.einsum("bmc,bchw->bmhw", torch.stack([mlp(x) for mlp, x in pairs], 1), pixels)
        scores, presence = self.iou_prediction_head(tokens[:, 1]), self.pred_obj_score_head(tokens[:, 0])
        return logits, scores, mask_tokens, presence
