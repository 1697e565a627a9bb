"""The names of `sam2.sam2_video_predictor`."""

import operator
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import Tensor

from freesam.errors import FreesamError
from freesam.layers.watch import Watch, checking_once
from freesam.models.decoder.prompts import Prompts
from freesam.models.sam2.video.follower import follower_of, square_mask
from freesam.models.sam2.video.heads import ABSENT, Found
from freesam.sam2.building import read_video_model
from freesam.sam2.video_frames import LazyFrames, encode_ahead, features_of
from freesam.sam2.video_model import Sam2Video
from freesam.sam2.video_state import (
    PROMPTED,
    TRACKED,
    State,
    VideoObject,
    new_state,
    object_named,
    objects_in,
    set_objects,
)
from freesam.torch_state import plain_arithmetic
from freesam.tracking.encoding import Pace
from freesam.tracking.holes import without_holes
from freesam.tracking.prompts import clicks, drawn

__all__ = ["SAM2VideoPredictor"]

Masks = tuple[int, list[Any], Tensor]
"""A frame's index, the objects' ids, and their logits [N, 1, H, W]. An absent object's are all -1024."""


class _StateError(FreesamError, RuntimeError):
    """Programs catch Meta's as a RuntimeError."""


class SAM2VideoPredictor(Sam2Video):
    """Prompts on any frame of a video, and propagation in either direction. It is itself the model."""

    @classmethod
    def from_pretrained(cls, model_id: str, **kwargs: Any) -> "SAM2VideoPredictor":
        """A Hugging Face model. The keywords are `build_sam2_video_predictor`'s."""
        model, settings = read_video_model(None, model_id, **kwargs)
        return cls(model, **settings)

    @plain_arithmetic()
    def init_state(
        self,
        video_path: Any,
        offload_video_to_cpu: bool = False,
        offload_state_to_cpu: bool = False,
        async_loading_frames: bool = False,
    ) -> State:
        """video_path: a video file or its bytes, a folder of frames, or a sequence of images.

        Frames are always read when they are needed, so only `offload_state_to_cpu` has an effect.
        """
        follower_of(self)
        if not len(images := LazyFrames(self, video_path)):
            raise FreesamError("the video has no frames")
        state = new_state(
            images, images.pixels(0).shape, self.device, offload_video_to_cpu, offload_state_to_cpu
        )
        features_of(self, state, 0)
        return state

    @plain_arithmetic()
    def add_new_points_or_box(
        self,
        inference_state: State,
        frame_idx: int,
        obj_id: Any,
        points: ArrayLike | None = None,
        labels: ArrayLike | None = None,
        clear_old_points: bool = True,
        normalize_coords: bool = True,
        box: ArrayLike | None = None,
    ) -> Masks:
        """Coordinates are in the video's pixels, or from 0 to 1 without `normalize_coords`."""
        state, frame = inference_state, _checked(inference_state, frame_idx)
        if box is not None and not clear_old_points:
            raise FreesamError("a box must come before any point: it needs clear_old_points=True")
        extent = (state["video_width"], state["video_height"]) if normalize_coords else (1, 1)
        prompt = clicks(points, labels, box, [self.image_size / side for side in extent])
        features, one = features_of(self, state, frame), object_named(state, obj_id)
        given = {"point_coords": prompt[0].to(self.device), "point_labels": prompt[1].to(self.device)}
        if not clear_old_points and frame in one.points:
            given = {key: torch.cat([one.points[frame][key], part], 1) for key, part in given.items()}
        recall, before = None, one.output(frame, self._kind_of(one, frame))
        if frame in one.visited and one.settled[PROMPTED]:
            recall = self._recall(one.settled, frame, state["num_frames"], one.visited[frame]["reverse"])
        logits = None if before is None else before["pred_masks"].to(self.device)
        found = follower_of(self).clicked(self, features, Prompts(*given.values()), recall, logits)
        one.points[frame] = given
        one.masks.pop(frame, None)
        return self._prompted(state, one, frame, found)

    add_new_points = add_new_points_or_box

    @plain_arithmetic()
    def add_new_mask(self, inference_state: State, frame_idx: int, obj_id: Any, mask: ArrayLike) -> Masks:
        """mask: H x W, of any size."""
        state, frame = inference_state, _checked(inference_state, frame_idx)
        is_soft = isinstance(mask, Tensor) and mask.is_floating_point() and mask.ndim == 2
        square = square_mask(
            torch.as_tensor(mask if is_soft else drawn(mask)).to(self.device), self.image_size
        )
        found = follower_of(self).heads.given(self, features_of(self, state, frame), square)
        one = object_named(state, obj_id)
        one.masks[frame] = square
        one.points.pop(frame, None)
        return self._prompted(state, one, frame, found)

    def _kind_of(self, one: VideoObject, frame: int) -> str:
        """What a prompt on this frame makes of it."""
        return PROMPTED if frame not in one.visited or self.add_all_frames_to_correct_as_cond else TRACKED

    def _prompted(self, state: State, one: VideoObject, frame: int, found: Found) -> Masks:
        kind, logits = self._kind_of(one, frame), without_holes(found.logits, self.fill_hole_area)
        one.fresh[kind][frame] = self._output(
            follower_of(self), found._replace(logits=logits.to(state["storage_device"]))
        )
        return self._masks_on(state, frame, kind)

    def _masks_on(self, state: State, frame: int, kind: str | None = None) -> Masks:
        objects, side = objects_in(state).values(), self.image_size // 4
        kind = kind or (PROMPTED if any(frame in one.fresh[PROMPTED] for one in objects) else TRACKED)
        absent = torch.full((1, 1, side, side), ABSENT, dtype=torch.float32, device=self.device)
        outputs = (one.output(frame, kind) for one in objects)
        each = [absent if output is None else output["pred_masks"] for output in outputs]
        return frame, state["obj_ids"], self._at_full_size(state, each)

    def _at_full_size(self, state: State, each: Sequence[Tensor]) -> Tensor:
        size = state["video_height"], state["video_width"]
        logits = F.interpolate(torch.cat([x.to(self.device) for x in each]), size, mode="bilinear")
        if self.non_overlap_masks:
            places = torch.arange(len(logits), device=self.device).view(-1, 1, 1, 1)
            logits = logits.where(logits.argmax(0, keepdim=True) == places, logits.clamp(max=-10))
        return logits

    @plain_arithmetic()
    def propagate_in_video_preflight(self, inference_state: State) -> None:
        """Make memories of the frames that have new prompts. `propagate_in_video` starts with this."""
        state, follower, objects = inference_state, follower_of(self), objects_in(inference_state)
        if not objects:
            raise _StateError("there is nothing to track: add points, a box or a mask first")
        for name, one in objects.items():
            if not (one.settled[PROMPTED] or one.fresh[PROMPTED]):
                raise _StateError(f"object {name!r} has no prompt: add points, a box or a mask, or remove it")
        for frame in sorted({at for one in objects.values() for part in one.fresh.values() for at in part}):
            coarse = features_of(self, state, frame).coarse
            for one, kind in ((one, kind) for one in objects.values() for kind in (TRACKED, PROMPTED)):
                if output := one.fresh[kind].get(frame):
                    logits, presence = output["pred_masks"].to(self.device), output["object_score_logits"]
                    (memory,) = follower.encoder(
                        coarse, logits, presence, self.binarize_mask_from_pts_for_mem_enc
                    )
                    self._clear_around(one, frame)
                    one.settled[kind][frame] = output | self._memory_entries(
                        follower, memory.to(state["storage_device"])
                    )
                    del one.fresh[kind][frame]
        for one in objects.values():
            for frame in one.settled[PROMPTED]:
                one.settled[TRACKED].pop(frame, None)

    def _clear_around(self, one: VideoObject, frame: int) -> None:
        """Memories near a prompt may hold the mistake that it corrects."""
        if self.clear_non_cond_mem_around_input:
            reach = self.memory_temporal_stride_for_eval * self.num_maskmem
            for near in range(frame - reach, frame + reach + 1):
                one.settled[TRACKED].pop(near, None)

    def propagate_in_video(
        self,
        inference_state: State,
        start_frame_idx: int | None = None,
        max_frame_num_to_track: int | None = None,
        reverse: bool = False,
    ) -> Iterator[Masks]:
        """The start frame, by default the earliest with a prompt, and then up to that many more."""
        state = inference_state
        self.propagate_in_video_preflight(state)
        if start_frame_idx is None:
            start_frame_idx = min(at for one in objects_in(state).values() for at in one.settled[PROMPTED])
        start, end = start_frame_idx, state["num_frames"]
        if reverse or start != end:  # a loop over chunks may end with an empty one
            start = _checked(state, start)
        frames = range(start, -1 if start else 0, -1) if reverse else range(start, end)
        if max_frame_num_to_track is not None:
            frames = frames[: max(0, min(end, max_frame_num_to_track) + 1)]
        # An object that is added meanwhile waits for the next propagation.
        objects, pace, passed = objects_in(state), Pace(self.device), set[Watch]()
        for frame in frames:
            with plain_arithmetic(), checking_once(passed):
                logits = self._propagate_to(state, list(objects.values()), frame, reverse)
                following = frame + frames.step
                if following in frames and any(
                    following not in x.settled[PROMPTED] for x in objects.values()
                ):
                    pace.hold_back()
                    encode_ahead(self, state, frame, following)
            yield frame, list(objects), logits

    def _propagate_to(self, state: State, objects: list[VideoObject], frame: int, reverse: bool) -> Tensor:
        follower = follower_of(self)
        if moving := [one for one in objects if frame not in one.settled[PROMPTED]]:
            if any(frame in one.points or frame in one.masks for one in moving):
                message = (
                    "propagation overwrites a correction: set add_all_frames_to_correct_as_cond to keep it"
                )
                warnings.warn(f"{message} (frame {frame})", stacklevel=3)
            recalls = [self._recall(one.settled, frame, state["num_frames"], reverse) for one in moving]
            logits, pointers, presence, memories = follower.step(
                self, features_of(self, state, frame), recalls
            )
            logits, memories = (
                x.to(state["storage_device"]) for x in (without_holes(logits, self.fill_hole_area), memories)
            )
            for one, memory, *found in zip(
                moving, memories, *(x.split(1) for x in (logits, pointers, presence)), strict=True
            ):
                one.settled[TRACKED][frame] = self._output(follower, found, memory)
        each = []
        for one in objects:
            one.visited[frame] = {"reverse": reverse}
            if frame in one.settled[PROMPTED]:
                self._clear_around(one, frame)
            each.append((one.settled[PROMPTED].get(frame) or one.settled[TRACKED][frame])["pred_masks"])
        return self._at_full_size(state, each)

    @plain_arithmetic()
    def clear_all_prompts_in_frame(
        self, inference_state: State, frame_idx: int, obj_id: Any, need_output: bool = True
    ) -> Masks | None:
        """The object's mask on that frame stays, as one that was tracked."""
        frame = _checked(inference_state, frame_idx)
        one = object_named(inference_state, obj_id)
        places: list[dict[int, Any]] = [one.points, one.masks, *one.fresh.values()]
        for entries in places:
            entries.pop(frame, None)
        if frame in one.settled[PROMPTED]:
            one.settled[TRACKED][frame] = one.settled[PROMPTED].pop(frame)
            one.visited.pop(frame, None)
        return self._masks_on(inference_state, frame) if need_output else None

    @plain_arithmetic()
    def remove_object(
        self, inference_state: State, obj_id: Any, strict: bool = False, need_output: bool = True
    ) -> tuple[list[Any], list[tuple[int, Tensor]]]:
        """The remaining ids, and their logits on each frame where the object had a prompt."""
        state, objects = inference_state, objects_in(inference_state)
        if (gone := objects.pop(obj_id, None)) is None and strict:
            raise _StateError(f"there is no object {obj_id!r}: the ids are {state['obj_ids']}")
        set_objects(state, objects)
        frames = sorted({*gone.points, *gone.masks}) if gone and objects and need_output else []
        return state["obj_ids"], [(frame, self._masks_on(state, frame)[2]) for frame in frames]

    def reset_state(self, inference_state: State) -> None:
        """Forget every object, and keep the video."""
        set_objects(inference_state, {})


def _checked(state: State, frame: Any) -> int:
    if not hasattr(frame, "__index__") or not 0 <= frame < state["num_frames"]:
        raise FreesamError(f"there is no frame {frame!r}: the video's are 0 to {state['num_frames'] - 1}")
    return operator.index(frame)
