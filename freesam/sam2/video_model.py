"""The video predictor's settings and its step on one frame, which some programs call without a state."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from freesam.errors import FreesamError
from freesam.models.decoder.prompts import Prompts
from freesam.models.sam2.model import Sam2
from freesam.models.sam2.video.follower import Follower, follower_of
from freesam.models.sam2.video.heads import Features, Found
from freesam.models.sam2.video.recall import RECENT, Recall
from freesam.models.sam2.video.weights import MEMORY_WIDTH
from freesam.sam2.video_state import Output, history_of
from freesam.torch_state import plain_arithmetic


class Sam2Video(Sam2):
    """The settings have Meta's names and defaults."""

    num_maskmem = RECENT + 1
    mem_dim = MEMORY_WIDTH

    fill_hole_area: int = 0
    non_overlap_masks: bool = False
    add_all_frames_to_correct_as_cond: bool = False
    clear_non_cond_mem_around_input: bool = False
    max_cond_frames_in_attn: int = -1
    memory_temporal_stride_for_eval: int = 1
    binarize_mask_from_pts_for_mem_enc: bool = False

    def __init__(self, model: Sam2, **settings: Any) -> None:
        """model: a SAM 2 from `freesam.load`, whose weights this shares."""
        if not isinstance(model, Sam2):
            follower_of(model)  # raises
        for name, value in settings.items():
            if name not in SETTINGS:
                raise FreesamError(
                    f"{name} is not one of the video predictor's settings: {', '.join(SETTINGS)}"
                )
            if not isinstance(value, int) or value < _LEAST.get(name, 0):
                kind = (
                    "true or false"
                    if SETTINGS[name] is bool
                    else f"a whole number from {_LEAST.get(name, 0)}"
                )
                raise FreesamError(f"{name} must be {kind}, not {value!r}")
        if settings.get("max_cond_frames_in_attn") in (0, 1):
            raise FreesamError("max_cond_frames_in_attn must be 2 or more, or -1 for all")
        vars(self).update(vars(model), cache={}, **settings)

    def _recall(self, settled: dict[str, Any], frame: int, length: int | None, reverse: bool) -> Recall:
        limits = {
            "stride": self.memory_temporal_stride_for_eval,
            "most_prompted": self.max_cond_frames_in_attn,
        }
        return history_of(settled).recall(frame, reverse=reverse, length=length, **limits)

    def _output(self, follower: Follower, found: Sequence[Tensor], memory: Tensor | None = None) -> Output:
        output = dict(zip(("pred_masks", "obj_ptr", "object_score_logits"), found, strict=True))
        return output | self._memory_entries(follower, memory)

    def _memory_entries(self, follower: Follower, memory: Tensor | None) -> Output:
        """Of one object's memory [h w, 64]."""
        if memory is None:
            return {"maskmem_features": None, "maskmem_pos_enc": None}
        shape = (1, -1, follower.attention.side, follower.attention.side)
        positions = follower.attention.memory_positions
        return {"maskmem_features": memory.T.view(shape), "maskmem_pos_enc": [positions.T.view(shape)]}

    @plain_arithmetic()
    def track_step(
        self,
        frame_idx: int,
        is_init_cond_frame: bool,
        current_vision_feats: Sequence[Tensor],
        current_vision_pos_embeds: Sequence[Tensor],
        feat_sizes: Sequence[Sequence[int]],
        point_inputs: dict[str, Tensor] | None,
        mask_inputs: Tensor | None,
        output_dict: dict[str, Any],
        num_frames: int | None,
        track_in_reverse: bool = False,
        run_mem_encoder: bool = True,
        prev_sam_mask_logits: Tensor | None = None,
    ) -> Output:
        """One object on one frame, for a caller that keeps the earlier outputs in `output_dict` itself.

        current_vision_feats: `forward_image`'s levels as [H W, 1, C]. mask_inputs: [1, 1, S, S].
        """
        if (batch := current_vision_feats[-1].shape[1]) != 1:
            raise FreesamError(f"track_step takes one object at a time, not {batch}")
        follower, side, memory = follower_of(self), self.image_size, None
        levels = zip(current_vision_feats, feat_sizes, strict=True)
        features = Features.of(*(x.permute(1, 2, 0).unflatten(2, tuple(size)) for x, size in levels))
        recall = None
        if not is_init_cond_frame and mask_inputs is None:
            recall = self._recall(output_dict, frame_idx, num_frames, track_in_reverse)
            if not recall.memories:
                raise FreesamError("output_dict has no earlier frame to track from")
        if mask_inputs is not None:
            mask = mask_inputs.to(self.device, torch.float32)
            found, large = follower.heads.given(self, features, mask), 20 * mask - 10
        else:
            if point_inputs is None and recall is not None:
                *parts, memory = follower.step(self, features, [recall])
                found = Found(*parts)
            else:
                prompt = follower.heads.no_points
                if point_inputs is not None:
                    prompt = Prompts(point_inputs["point_coords"], point_inputs["point_labels"])
                found = follower.clicked(self, features, prompt, recall, prev_sam_mask_logits)
            large = F.interpolate(found.logits, (side, side), mode="bilinear")
        if run_mem_encoder and memory is None:
            binary = self.binarize_mask_from_pts_for_mem_enc and point_inputs is not None
            memory = follower.encoder(features.coarse, large, found.presence, binary)
        output = self._output(follower, found, memory[0] if run_mem_encoder and memory is not None else None)
        return output | {
            "point_inputs": point_inputs,
            "mask_inputs": mask_inputs,
            "pred_masks_high_res": large,
        }


SETTINGS = dict(Sam2Video.__annotations__)
_LEAST = {"max_cond_frames_in_attn": -1, "memory_temporal_stride_for_eval": 1}
