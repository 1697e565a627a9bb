"""segment-anything's model with its image encoder on freesam's layers."""

from collections.abc import Iterable
from typing import Any

import torch
from segment_anything.modeling import ImageEncoderViT, Sam
from torch import Tensor, nn

from freesam import memory
from freesam.errors import FreesamError
from freesam.kernels import dispatch
from freesam.kernels.checks import refuse_gradient
from freesam.layers.base import Layer, frozen, has_hooks
from freesam.layers.graph import replay_each
from freesam.layers.linear import WEIGHT_DTYPES
from freesam.models.decoder.prompts import Prompts
from freesam.models.sam import forks
from freesam.models.sam.decoding import decode
from freesam.models.sam.ends import FusedNeck, FusedPatchEmbed
from freesam.models.sam.geometry import full_size
from freesam.torch_state import without_autocast


class FusedImageEncoder(Layer, ImageEncoderViT):
    """Maps normalised images [B, 3, S, S] to fp32 embeddings [B, 256, S / 16, S / 16]."""

    def __init__(self, stock: ImageEncoderViT, blocks: Iterable[nn.Module], precision: str) -> None:
        """Takes over all of `stock` except its blocks."""
        super().__init__()
        self.img_size, self._built_for, self.precision = stock.img_size, stock.img_size, precision
        self.patch_embed = FusedPatchEmbed(stock.patch_embed.proj)
        self.pos_embed = None if stock.pos_embed is None else frozen(stock.pos_embed)
        self.blocks = nn.ModuleList(blocks)
        self.neck = FusedNeck(*stock.neck)

    def _check(self, x: Tensor) -> None:
        if self.img_size != self._built_for:  # the position tables decide what attends to what
            raise FreesamError(
                f"this encoder is built for {self._built_for} pixels, and img_size is now {self.img_size}: "
                "change the size on the float model, and give that to freesam.optimize"
            )
        weight = self.patch_embed.proj.weight
        shape = (weight.shape[1], self.img_size, self.img_size)
        if x.shape[1:] != shape or not x.is_floating_point():
            wanted = " x ".join(map(str, shape))
            given = f"{x.dtype} {list(x.shape)}"
            raise FreesamError(f"the encoder takes floating-point B x {wanted}, not {given}")
        if x.device != weight.device:
            raise FreesamError(f"the images are on {x.device} and the encoder is on {weight.device}")
        refuse_gradient("the image", x)

    def _encode(self, tokens: Tensor) -> Tensor:
        for block in self.blocks:
            tokens = block(tokens)
        return self.neck(tokens.permute(0, 3, 1, 2))

    def _encode_patches(self, patches: Tensor) -> tuple[Tensor]:
        return (self._encode(self.patch_embed.embed(patches, self.pos_embed)),)

    @torch.compiler.disable
    def forward(self, x: Tensor) -> Tensor:
        self._check(x)
        dtype = dispatch.activation_dtype(WEIGHT_DTYPES[self.precision], x.device)
        patches = self.patch_embed.cut(x)
        if len(x) == 0:
            return x.new_empty((0, len(self.neck[0].weight), *patches.shape[1:3]), dtype=torch.float32)
        advice = memory.IMAGES if len(x) > 1 else memory.MODEL
        with advice, torch.no_grad(), without_autocast(x.device):
            if (result := replay_each(self, self._encode_patches, patches, dtype)) is not None:
                return result[0]
            # A hook expects the whole batch. Otherwise one image at a time needs least memory.
            parts = [x] if has_hooks(self) else x.split(1)
            return torch.cat(
                [self._encode(self.patch_embed(part.to(dtype), self.pos_embed)) for part in parts]
            )

    def extra_repr(self) -> str:
        return f"precision={self.precision}"


class FusedSam(Layer, Sam):
    """A Sam that ignores `.half()`: the decoder's masks get worse in anything below fp32."""

    pixel_std: Tensor

    def __init__(self, stock: Sam, encoder: FusedImageEncoder) -> None:
        super().__init__()
        self.image_encoder = encoder
        self.prompt_encoder = stock.prompt_encoder.float()
        self.mask_decoder = stock.mask_decoder.float()
        for name in ("pixel_mean", "pixel_std"):
            self.register_buffer(name, getattr(stock, name).float(), persistent=False)

    def preprocess(self, x: Tensor) -> Tensor:
        if (channels := self.pixel_std.numel()) != 3 and not self.pixel_std.all():
            raise FreesamError(
                f"the checkpoint does not say how to normalise its {channels} channels: "
                f"set the model's pixel_mean and pixel_std to tensors of {channels} x 1 x 1"
            )
        return super().preprocess(x)

    @torch.no_grad()
    def forward(
        self, batched_input: list[dict[str, Any]], multimask_output: bool, hq_token_only: bool = False
    ) -> list[dict[str, Tensor]]:
        """As segment-anything's, and an image may have zero prompts. SAM-HQ's programs pass `hq_token_only`,
        which only the HQ decoder reads."""
        if not batched_input:
            return []
        images = torch.stack([self.preprocess(one["image"]) for one in batched_input])
        embeddings, _ = forks.embed(self, images)
        outputs = []
        for one, embedding in zip(batched_input, embeddings, strict=True):
            prompts = Prompts(*map(one.get, ("point_coords", "point_labels", "boxes", "mask_inputs")))
            logits, scores = decode(self, embedding[None], prompts, multimask_output)
            masks = full_size(self, logits, one["image"].shape[-2:], one["original_size"], as_masks=True)
            outputs.append({"masks": masks, "iou_predictions": scores, "low_res_logits": logits})
        return outputs
