"""The whole of SAM 2, with the attributes of Meta's model that programs use on images."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from freesam.checkpoints.tensors import Tensors
from freesam.layers.base import Layer
from freesam.models.decoder.prompts import Prompts, moved
from freesam.models.sam2.heads import Sam2MaskDecoder, Sam2PromptEncoder
from freesam.models.sam2.hiera import HieraEncoder
from freesam.models.sam2.layouts import VIDEO_PARTS, from_metas_names
from freesam.models.sam2.positions import sine_positions


class Sam2(Layer):
    """Version 2.0 or 2.1, which compute the same on images. It ignores `.half()`, as our SAM 1 does.

    The parts that only video needs are bare tensors under Meta's names. The folder `video` runs them.
    """

    image_format = "RGB"
    mask_threshold = 0.0
    directly_add_no_mem_embed = True
    num_feature_levels = 3

    def __init__(self, encoder: HieraEncoder) -> None:
        super().__init__()
        self.image_encoder, self.hidden_dim = encoder, encoder.shape.channels
        self.sam_prompt_encoder = Sam2PromptEncoder(self.hidden_dim, self.image_size).float()
        self.sam_mask_decoder = Sam2MaskDecoder(self.hidden_dim).float()
        self.no_mem_embed = nn.Parameter(torch.zeros(1, 1, self.hidden_dim, dtype=torch.float32))

    # SAM 1's names, by which the shared decoder reads either model.
    prompt_encoder = property(lambda self: self.sam_prompt_encoder)
    mask_decoder = property(lambda self: self.sam_mask_decoder)

    @property
    def image_size(self) -> int:
        return self.image_encoder.shape.image_size

    @property
    def device(self) -> torch.device:
        return self.no_mem_embed.device

    def video_tensors(self) -> Tensors:
        return {name: tensor for name, tensor in self.named_parameters() if name.startswith(VIDEO_PARTS)}

    def make_room_for_video(self, shapes: Mapping[str, Sequence[int]]) -> None:
        """Add an empty parameter for each of these names that is a video part's, and is missing."""
        missing = shapes.keys() - self.video_tensors().keys()
        for name in sorted(name for name in missing if name.startswith(VIDEO_PARTS)):
            *path, attribute = name.split(".")
            owner: nn.Module = self
            for step in path:
                if step not in owner._modules:
                    owner.add_module(step, nn.Module())
                owner = owner.get_submodule(step)
            owner.register_parameter(attribute, nn.Parameter(self.no_mem_embed.new_empty(shapes[name])))

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """The tensors may have Meta's names."""
        tensors = from_metas_names(dict(state_dict))
        self.make_room_for_video({name: x.shape for name, x in tensors.items() if isinstance(x, Tensor)})
        return super().load_state_dict(tensors, strict, assign)

    def forward_image(self, img_batch: Tensor) -> dict[str, Any]:
        """Of normalised images [B, 3, S, S]: the three levels, finest first, and their sine positions."""
        levels = list(self.image_encoder(img_batch))
        positions = [self._positions(level.shape[2]).expand(len(level), -1, -1, -1) for level in levels]
        return {"vision_features": levels[-1], "vision_pos_enc": positions, "backbone_fpn": levels}

    def _prepare_backbone_features(self, backbone_out: dict[str, Any]) -> tuple[Any, ...]:
        """`forward_image`'s result, its levels and positions as [H W, B, C], and their heights and widths."""
        levels, positions = (backbone_out[key] for key in ("backbone_fpn", "vision_pos_enc"))
        rows = ([x.flatten(2).permute(2, 0, 1) for x in group] for group in (levels, positions))
        return dict(backbone_out), *rows, [tuple(level.shape[2:]) for level in levels]

    def _positions(self, side: int) -> Tensor:
        return self.derived(("positions", side), lambda: sine_positions(self.hidden_dim, side, self.device))

    def run_decoder(
        self, features: Tensor, skips: Sequence[Tensor], prompts: Prompts, multimask: bool
    ) -> tuple[Tensor, Tensor]:
        """Logits and scores from the torch modules, for prompts whose boxes are points."""
        points, labels, _, masks = (None if part is None else moved(part, self.device) for part in prompts)
        sparse, dense = self.sam_prompt_encoder(None if points is None else (points, labels), None, masks)
        positions, shared = self.sam_prompt_encoder.get_dense_pe(), len(features) == 1
        return self.sam_mask_decoder(features, positions, sparse, dense, multimask, shared, skips)[:2]
